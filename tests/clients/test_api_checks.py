"""`make lint-protos` passes on the API, and fails on changes that would hurt its users."""

import shutil
import subprocess

import pytest

from tests.support.manual import REPOSITORY

pytestmark = pytest.mark.real


@pytest.fixture
def lint_with(tmp_path):
    def lint(file, old, new):
        shutil.copytree(REPOSITORY / "protos", tmp_path / "protos")
        for name in ("Makefile", "buf.yaml"):
            shutil.copy(REPOSITORY / name, tmp_path)
        proto = tmp_path / "protos/tesferry/v1" / file
        assert old in proto.read_text()
        proto.write_text(proto.read_text().replace(old, new))
        command = ["make", "lint-protos", f"BUF={REPOSITORY}/.tools/bin/buf"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return lint


def test_a_new_field_passes(lint_with):
    done = lint_with("receipt.proto", "string md5 = 3;", "string md5 = 3;\n// New.\nbool x = 99;")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("receipt.proto", "string md5 = 3;", "string md5 = 99;", "was deleted"),
        ("receipt.proto", "string md5 = 3;", "bool md5 = 3;", "changed type"),
        ("config.proto", '"KmsKeyID"', '"KmsKey"', "json_name"),
        ("verifier.proto", "Verify(stream ", "Verify(", "client streaming"),
        ("receipt.proto", "string md5 = 3;", "string md5 = 3;\nbool x = 99;", "comment"),
    ],
)
def test_a_breaking_or_unexplained_change_fails(lint_with, file, old, new, complaint):
    done = lint_with(file, old, new)
    assert done.returncode != 0
    assert complaint in done.stdout + done.stderr
