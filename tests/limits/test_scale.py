"""Large tasks work, through the commands and under caps on memory and descriptors."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tesferry.limits import MIB
from tests.limits.caps import capped
from tests.support.commands import Ending, Tesferry
from tests.support.ferry import read_tree, write_tree

pytestmark = pytest.mark.real


@pytest.fixture
def tesferry():
    """In memory, since a disk would spend minutes on syncing so many files."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Tesferry(Path(directory))


def completed(tesferry, command, workspace, *, descriptors=1024, **task):
    program = capped(data=1024 * MIB, nofile=descriptors)
    arguments = tesferry.arguments(command, ["--work-dir", workspace], task)
    done = subprocess.run([*program, *arguments], capture_output=True, text=True, check=False)
    ending = Ending(done.returncode, done.stdout, done.stderr)
    assert ending.state == "COMPLETE", ending.system_logs
    return ending


def test_a_task_has_20_000_inputs_with_long_urls(tesferry):
    directory, files = "n" * 250, {str(n): b"%d" % n for n in range(20_000)}
    write_tree(tesferry.share / directory, files)
    inputs = [{"path": f"/in/{name}", "url": f"/shared/{directory}/{name}"} for name in files]

    completed(tesferry, "stage", tesferry.workspaces, inputs=inputs)

    assert read_tree(tesferry.workspaces / "in") == files


def test_an_output_has_100_000_files(tesferry):
    names = sorted(map(str, range(100_000)))
    (tesferry.workspaces / "out").mkdir(parents=True)
    for name in names:
        os.mknod(f"{tesferry.workspaces}/out/{name}")
    outputs = [{"path": "/out", "url": "/shared/r", "type": "DIRECTORY"}]

    ending = completed(tesferry, "publish", tesferry.workspaces, outputs=outputs)

    assert [each["path"] for each in ending.log["outputs"]] == [f"/out/{name}" for name in names]
    assert sorted(os.listdir(tesferry.share / "r")) == names


def test_5_000_objects_go_out_and_come_back_with_128_descriptors(tesferry, minio):
    bucket, files = minio.new_bucket(), {f"{n % 50}/{n}": b"%d" % n for n in range(5000)}
    tesferry.config["GenericS3"] = [bucket.entry()]
    first, second = tesferry.workspaces / "first", tesferry.workspaces / "second"
    write_tree(first / "m", files)
    entries = [{"path": "/m", "url": bucket.url("m/"), "type": "DIRECTORY"}]

    completed(tesferry, "publish", first, descriptors=128, outputs=entries)
    completed(tesferry, "stage", second, descriptors=128, inputs=entries)

    assert read_tree(second / "m") == files
