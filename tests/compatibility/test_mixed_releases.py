"""The released commit and today's code, side by side as they are during an upgrade."""

import json
import os
import subprocess

import pytest

from tesferry import InvalidError, TesferryError
from tesferry.teams import config_for
from tesferry.v1.failure_pb2 import Reason
from tesferry_planner.planning.plan import plan_task
from tests.support.commands import Ending, shell
from tests.support.ferry import mounted_config
from tests.support.fleet import running_fleet
from tests.support.processes import BIN
from tests.support.release import installed_release
from tests.support.services import config_of, task_of
from tests.verifier.receipts import acknowledged, proof_of

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def programs():
    return {"released": installed_release() / "tesferry", "today": BIN / "tesferry"}


@pytest.mark.parametrize(("worker", "services"), [("released", "today"), ("today", "released")])
@pytest.mark.parametrize(("code", "state"), [(0, "COMPLETE"), (3, "EXECUTOR_ERROR")])
def test_a_worker_runs_a_task_through_the_other_releases_services(
    programs, late_mount, tmp_path, worker, services, code, state
):
    bucket, mount = late_mount
    bucket.put("in/tree/b", "ferry")
    task = {
        "inputs": [
            {"path": "/in/a", "url": bucket.put("in/a", "tes")},
            {"path": "/in/tree", "url": bucket.url("in/tree"), "type": "DIRECTORY"},
        ],
        "executors": [shell(f"cat in/a in/tree/b | tee out/api > out/mounted; exit {code}")],
        "outputs": [
            {"path": "/out/api", "url": bucket.url("api")},
            {"path": "/out/mounted", "url": bucket.url("results/mounted")},
        ],
    }
    config = mounted_config(bucket, write=mount) | {"Verifier": {"PollInterval": "200ms"}}
    with running_fleet(config, program=[programs[services]]) as fleet:
        done = subprocess.run(
            [programs[worker], "run", "-", "--runtime", "process", *fleet.flags()],
            input=json.dumps(task),
            env=os.environ | {"TMPDIR": str(tmp_path)},
            capture_output=True,
            text=True,
            check=False,
        )

    ending = Ending(done.returncode, done.stdout, done.stderr)
    assert (ending.state, ending.exit_codes) == (state, [code]), ending.system_logs
    assert [output["path"] for output in ending.log["outputs"]] == ["/out/api", "/out/mounted"]
    assert bucket.get("api") == bucket.get("results/mounted") == b"tesferry"


def test_the_released_verifier_refuses_a_receipt_of_a_later_version(programs):
    with (
        running_fleet({}, names=["verifier"], program=[programs["released"]]) as fleet,
        fleet.client() as client,
        pytest.raises(InvalidError) as refusal,
    ):
        client.verify(proof_of(acknowledged(version=2)))
    assert refusal.value.reason == Reason.REASON_UNSUPPORTED_VERSION


def test_each_released_service_refuses_a_teams_task(programs, minio, tmp_path):
    """It has the operator's keys, which reach the bucket, and must not use them."""
    bucket = minio.new_bucket()
    task = task_of(inputs=[{"path": "/in/a", "url": bucket.put("a", "private")}])
    config = config_of({"Teams": [{"Name": "lab", "GenericS3": [bucket.entry()]}]})
    plan = plan_task(task, config_for(config, "lab"))
    with (
        running_fleet({"GenericS3": [bucket.entry()]}, program=[programs["released"]]) as fleet,
        fleet.client() as client,
    ):
        for call in (
            lambda: client.plan(task, team="lab"),
            lambda: client.submit(task, team="lab"),
            lambda: client.stage(plan, tmp_path),
            lambda: client.publish(plan, tmp_path),
            lambda: client.verify(proof_of(acknowledged(version=2, team="lab"), team="lab")),
        ):
            with pytest.raises(TesferryError) as refusal:
                call()
            assert refusal.value.reason == Reason.REASON_UNSUPPORTED_VERSION
    assert list(tmp_path.iterdir()) == []
