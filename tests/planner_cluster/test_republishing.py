"""Setting an ended task back to just after its executors."""

import pytest

from tesferry import ClusterError
from tesferry.v1.planner_pb2 import Phase
from tesferry.v1.stored_pb2 import Checkpoint
from tesferry.v1.task_pb2 import State
from tesferry_kube import records
from tesferry_kube.records import Record
from tesferry_planner.controller import cleanup
from tesferry_planner.controller.republishing import republish
from tests.planner_cluster.planners import SPLIT, planner, shows
from tests.support.kube import eventually
from tests.support.services import task_of


@pytest.fixture
def client(kube):
    with planner(**SPLIT) as client:
        yield client


@pytest.fixture
def record(api, client):
    """A task whose outputs were not verified, after the controller has tidied up."""
    client.submit(task_of())
    record = Record.require(api, "task-1")
    log = {"logs": [{"stdout": "ran"}], "end_time": "then", "outputs": [{"path": "/a"}]}
    trace = {"failure": {"message": "late"}, "outputs": {"files": [{"path": "/a"}]}}
    chunks = record.store(Checkpoint(log=log, trace=trace, proof={"receipts": [{"path": "/a"}]}))

    def end(head):
        head.checkpoint.CopyFrom(chunks)
        records.hand_over(head, needs_workspace=True)
        head.executors_begun, head.cause, head.status.team = 1, "it timed out.", "lab"
        head.status.keeps_workspace = head.has_workspace = True
        records.end(head, State.SYSTEM_ERROR)

    record.update(end)
    eventually(lambda: record.reread().head.tidy)
    return record.reread()


def count(record, kind):
    return len(list(record.api.all(kind, record.owned)))


def test_the_executors_work_is_kept_and_one_worker_waits_for_quota(client, record, kube):
    secrets, kube.quota["Job"] = count(record, "Secret"), 0

    status = client.republish("task-1")

    assert (status.state, status.phase, status.team) == (
        State.QUEUED,
        Phase.PHASE_PUBLISHING,
        "lab",
    )
    shows(client, "task-1", "exceeded quota")
    assert not client.republish("task-1").HasField("end_time")
    del kube.quota["Job"]
    eventually(lambda: count(record, "Job"))
    checkpoint = record.reread().checkpoint()
    assert [each.stdout for each in checkpoint.log.logs] == ["ran"]
    assert checkpoint.log.system_logs[0] == "it timed out."
    assert not any((checkpoint.HasField("proof"), checkpoint.log.outputs))
    assert not checkpoint.trace.ListFields()
    assert (count(record, "Secret"), count(record, "PersistentVolumeClaim")) == (secrets, 1)


def test_of_two_calls_at_once_only_one_rewinds(record):
    rival, secrets = record.reread(), count(record, "Secret")
    republish(record)

    assert not republish(rival).HasField("end_time")
    assert (rival.head.checkpoint, count(record, "Secret")) == (record.head.checkpoint, secrets)


def test_a_release_that_comes_first_wins(record):
    record.reread().update(cleanup.release)

    with pytest.raises(ClusterError, match=r"keeps no workspace|there is no task"):
        republish(record)
