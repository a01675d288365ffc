"""Cromwell's script leaves the writing of a step's `stdout` to a `tee` in the background."""

import shutil

import pytest

from tests.support.engine_tasks import cromwell

pytestmark = pytest.mark.real


@pytest.fixture(params=["bash", "dash", "ash"])
def shell(request, tmp_path):
    """Cromwell's `system.job-shell`."""
    if request.param != "ash":
        return request.param
    (tmp_path / "ash").symlink_to(shutil.which("busybox"))
    return str(tmp_path / "ash")


def run_in(shell, tesferry, runtime, command, last_line=""):
    task = cromwell(command)
    task["executors"][0]["command"][0] = shell
    task["inputs"][0]["content"] += f"; {last_line}" * bool(last_line)
    return tesferry("run", "--runtime", runtime, **task)


def test_what_the_background_writes_late_is_published(tesferry, shell):
    ending = run_in(shell, tesferry, "process", "{ sleep 0.5; echo late | tee total; } &")

    assert (ending.state, ending.printed) == ("COMPLETE", ["late\n"])
    assert (tesferry.share / "r/total").read_text() == "late\n"


@pytest.mark.parametrize("runtime", ["sandbox"], indirect=True)
def test_a_sandbox_waits_for_it_too(tesferry, runtime):
    ending = run_in("bash", tesferry, runtime, "{ sleep 0.5; echo late > total; } &")

    assert (ending.state, (tesferry.share / "r/total").read_text()) == ("COMPLETE", "late\n")


def test_a_daemon_does_not_hold_up_the_script_or_change_its_exit_code(tesferry, shell):
    ending = run_in(shell, tesferry, "process", "sleep 600 & echo cause >&2", "exit 7")

    assert (ending.exit_codes, ending.log["logs"][0]["stderr"]) == ([7], "cause\n")
