import shutil
import subprocess

import pytest

from tests.support.commands import IMAGE, Ending
from tests.support.processes import BIN

TASK = {"executors": [{"image": IMAGE, "command": ["/bin/sh", "-c", ":"]}]}


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """The only directory on PATH. Its docker is installed, and has no engine behind it."""
    directory = tmp_path / "tools"
    directory.mkdir()
    (directory / "docker").write_text("#!/bin/sh\necho 'the daemon is down' >&2\nexit 1\n")
    (directory / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(directory))
    return directory


def test_with_nothing_that_works_the_default_is_process(tesferry, tools):
    ending = tesferry("run", **TASK)
    assert (ending.state, ending.log["metadata"]) == ("COMPLETE", {"runtime": "process"})
    assert '"runtime": "process"' in ending.stderr


@pytest.mark.real
def test_without_an_engine_the_default_is_sandbox(tesferry, tools):
    (tools / "bwrap").symlink_to(shutil.which("bwrap", path="/usr/bin:/usr/local/bin"))
    ending = tesferry("run", **TASK)
    assert (ending.state, ending.log["metadata"]) == ("COMPLETE", {"runtime": "sandbox"})


@pytest.mark.parametrize(
    ("name", "cause"), [("sandbox", "bwrap is not installed"), ("container", "the daemon is down")]
)
def test_a_chosen_runtime_that_does_not_work_says_why(tesferry, tools, name, cause):
    ending = tesferry("run", "--runtime", name, **TASK)
    assert (ending.code, ending.stdout) == (1, "")
    assert cause in ending.stderr


def test_exit_codes_count_under_a_parent_that_ignores_sigchld(tesferry, tools):
    """Both the executor's and that of the docker that does not work."""
    failing = {"executors": [{"image": IMAGE, "command": ["/bin/sh", "-c", "exit 3"]}]}
    parent = ["/bin/bash", "-c", 'trap "" CHLD; exec "$@"', "parent"]
    command = [*parent, BIN / "tesferry", *tesferry.arguments("run", [], failing)]

    done = subprocess.run(command, capture_output=True, text=True, check=False)

    ending = Ending(done.returncode, done.stdout, done.stderr)
    assert (ending.code, ending.state, ending.exit_codes) == (1, "EXECUTOR_ERROR", [3])
    assert ending.log["metadata"] == {"runtime": "process"}
