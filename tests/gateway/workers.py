"""What a worker on the in-process API server would write."""

from tesferry.v1.stored_pb2 import Checkpoint
from tesferry.v1.task_pb2 import State, TaskLog
from tesferry_kube import records
from tests.support.processes import wait_until


def end_attempt(kube, api, attempt_id, state=State.COMPLETE, interruption=0, **log):
    """End an attempt as its worker would, once it has been submitted."""
    wait_until(lambda: kube.objects("Job", f"tesferry/task={attempt_id}"))
    record = records.Record.require(api, attempt_id)
    chunks = record.store(Checkpoint(log=TaskLog(**log)))

    def change(head):
        head.checkpoint.CopyFrom(chunks)
        head.status.interruption = interruption
        records.end(head, state)

    record.update(change)
