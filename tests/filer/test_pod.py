"""The filer in a sandbox like its Pod: a read-only root, an unknown UID, and separate mounts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ferry import read_tree, write_tree
from tests.support.ftp import ftp_server
from tests.support.processes import BIN

pytestmark = pytest.mark.real

UID = "54321"
BINARY = bytes(range(256))
MOUNTS = ["/data", "/data/sub", "/out"]
PROJECT = Path(__file__).parents[2]
SYSTEM = filter(os.path.exists, ["/usr", "/bin", "/lib", "/lib64", "/etc"])
IMAGE = [*SYSTEM, sys.base_prefix, sys.prefix, PROJECT]


def mounted(option, source, target):
    """bwrap would make the directories above a mount private to root."""
    above = reversed(Path(target).parents[:-1])
    return [*(word for parent in above for word in ("--dir", parent)), option, source, target]


def run_in_pod(direction, task, directory, prefix):
    task_mount = "--bind" if direction == "inputs" else "--ro-bind"
    mounts = [("--ro-bind", path, path) for path in IMAGE]
    mounts += [(task_mount, directory / f"dir{n}", prefix + at) for n, at in enumerate(MOUNTS)]
    mounts += [("--ro-bind", directory / "netrc", "/opt/home/.netrc")]
    command = [
        *("bwrap", "--dev", "/dev", *(word for mount in mounts for word in mounted(*mount))),
        *("--remount-ro", "/", "--chdir", "/", "--setenv", "HOME", "/opt/home"),
        *("--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"),
        *("setpriv", "--reuid", UID, "--regid", UID, "--clear-groups"),
        *(BIN / "filer", direction, json.dumps(task)),
    ]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("prefix", ["", "/tesk/task"], ids=["old", "new"])
def test_each_generation_is_detected_and_needs_no_privilege(tmp_path, prefix):
    write_tree(tmp_path, {"ftp/f": BINARY, "netrc": b"machine 127.0.0.1 login ann password pw"})
    (tmp_path / "netrc").chmod(0o644)
    for number in range(len(MOUNTS)):
        (tmp_path / f"dir{number}").mkdir()
        (tmp_path / f"dir{number}").chmod(0o777)
    with ftp_server(tmp_path / "ftp", users={"ann": "pw"}) as server:
        task = {
            "inputs": [
                {"url": f"{server.endpoint}/f", "path": "/data/f", "type": "FILE"},
                {"content": "text", "path": "/data/sub/g", "type": "FILE"},
            ],
            "outputs": [{"url": f"{server.endpoint}/r", "path": "/out", "type": "DIRECTORY"}],
        }

        staged = run_in_pod("inputs", task, tmp_path, prefix)
        assert staged.returncode == 0, staged.stdout + staged.stderr
        assert (tmp_path / "dir0/f").stat().st_uid == int(UID)
        assert (tmp_path / "dir1/g").read_bytes() == b"text"

        (tmp_path / "dir2/link").symlink_to("/data/f")
        published = run_in_pod("outputs", task, tmp_path, prefix)
        assert published.returncode == 0, published.stdout + published.stderr
        assert '"relative":"link","size_bytes":"256"' in published.stdout

        (tmp_path / "dir2/stolen").symlink_to("/opt/home/.netrc")
        assert run_in_pod("outputs", task, tmp_path, prefix).returncode == 1

    assert read_tree(tmp_path / "ftp/r") == {"link": BINARY}
