"""The Go example, built on freshly generated stubs, against served services."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.commands import shell
from tests.support.manual import REPOSITORY
from tests.support.processes import background, wait_until

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    out = tmp_path_factory.mktemp("go")
    subprocess.run(["make", "go-example", f"GO_OUT={out}"], cwd=REPOSITORY, check=True)
    return out / "bin/one-task"


@pytest.fixture
def command_for(program, site, tmp_path):
    def command(**task):
        (tmp_path / "task.json").write_text(json.dumps({"id": "go-1"} | task))
        flags = site.addresses | {"workspace": site.workspace, "journal": tmp_path / "journal"}
        return [
            program,
            *(f"-{name}={value}" for name, value in flags.items()),
            tmp_path / "task.json",
        ]

    return command


@contextmanager
def killed_in(step, command):
    """Run the example until it starts a step. On leaving, kill it and its executor with SIGKILL."""
    with background(*command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            assert f"starting {step}\n" in iter(process.stderr.readline, "")
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL


def finish(command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_it_finishes_a_task_after_being_killed_before_each_call(site, command_for, tmp_path):
    """A call waits for a service that is down, so a step that was wrongly repeated would hang."""
    bucket, gate = site.bucket, tmp_path / "gate"
    bucket.put("results/word", "OLD!")
    command = command_for(
        inputs=[{"url": bucket.put("word", "ahoy"), "path": "/in/word"}],
        executors=[
            shell("tr a-z A-Z < in/word > out/word; echo ran >> out/runs"),
            shell(f"touch waiting; test -e {gate} || sleep 600"),
        ],
        outputs=[
            {"path": "/out/word", "url": bucket.url("results/word")},
            {"path": "/out/runs", "url": bucket.url("runs")},
        ],
    )
    with site.serving("planner"), killed_in("stage", command):
        assert not site.workspace.exists()
    with site.serving("transfer"), killed_in("executor-1", command):
        wait_until((site.workspace / "waiting").exists)
    gate.touch()
    bucket.server.client.delete_object(Bucket=bucket.name, Key="word")
    with killed_in("publish", command):
        assert bucket.contents() == {"results/word": b"OLD!"}
    with site.serving("transfer"), killed_in("verify", command):
        (site.workspace / "out/word").write_text("too late")
    with site.serving("transfer"), site.serving("verifier"):
        done = finish(command)

    assert (done.returncode, done.stderr) == (0, "starting verify\n")
    assert bucket.contents() == {"results/word": b"AHOY", "runs": b"ran\n"}
    evidence = dict(line.split() for line in done.stdout.splitlines())
    assert evidence.pop(bucket.url("runs")) == "EVIDENCE_ACKNOWLEDGED"
    assert evidence == {bucket.url("results/word"): "EVIDENCE_ETAG"}
    assert not site.workspace.exists()


def test_a_plan_in_parts_is_passed_on_and_a_missing_output_fails_the_task(site, command_for):
    bucket = site.bucket
    command = command_for(
        inputs=[{"path": f"/in/{name}", "content": name * 900_000} for name in "abc"],
        executors=[shell("cat in/* | wc -c > out/size")],
        outputs=[{"path": f"/out/{name}", "url": bucket.url(name)} for name in ("size", "never")],
    )
    with site.serving("planner"), site.serving("transfer"), site.serving("verifier"):
        done = finish(command)

    assert len(json.loads((site.workspace.parent / "journal/plan").read_text())) > 1
    assert bucket.contents() == {"size": b"2700000\n"}
    assert done.returncode == 1
    assert "/out/never" in done.stderr
    assert "the task is not complete" in done.stderr
    assert (site.workspace / "out/size").exists()
