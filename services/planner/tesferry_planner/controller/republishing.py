"""Publishing a kept workspace again: an ended task is set back to just after its executors."""

import structlog

from tesferry.errors import ClusterError, quoted
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import Phase, TaskStatus, TaskTrace
from tesferry.v1.stored_pb2 import TaskHead
from tesferry.v1.task_pb2 import State
from tesferry_kube import records
from tesferry_kube.records import Record

log = structlog.get_logger()


def republish(record: Record) -> TaskStatus:
    """Put the task in line for a worker that publishes, and runs no executor."""
    status = record.head.status
    if not record.has_ended or status.state == State.COMPLETE:  # The call is being repeated.
        return status
    if not status.keeps_workspace:
        raise ClusterError(
            Reason.REASON_REJECTED,
            f"task {quoted(record.task_id)} ended {State.Name(status.state)} and keeps no "
            "workspace. Submit it again, under another id.",
        )
    if not record.head.tidy:
        raise ClusterError(
            Reason.REASON_UNAVAILABLE,
            f"the last worker of task {quoted(record.task_id)} is still being removed. Try again.",
        )
    _rewind(record)
    return republish(record)  # It is at work now, unless a release came first.


def _rewind(record: Record) -> None:
    """Drop the receipts and the ending, unless another call or a release got there first."""
    ended, checkpoint = record.head, record.checkpoint()
    checkpoint.ClearField("proof")
    checkpoint.log.ClearField("end_time")
    checkpoint.log.ClearField("outputs")
    notes = (ended.cause, "The kept workspace is published again. The lines above are older.")
    checkpoint.log.system_logs.extend(filter(None, notes))
    _forget_publishing(checkpoint.trace)
    chunks = record.store(checkpoint)

    def reopen(head: TaskHead) -> None:
        status = head.status
        if status.end_time != ended.status.end_time or not status.keeps_workspace:
            return
        for name in ("worker", "cause", "tidy", "hand_over", "lost_worker"):
            head.ClearField(name)
        for part in ("detail", "end_time", "expire_time", "keeps_workspace", "interruption"):
            status.ClearField(part)
        status.state, status.phase, head.needs_job = State.QUEUED, Phase.PHASE_PUBLISHING, True
        _forget_publishing(head.trace)
        records.set_checkpoint(head, chunks, checkpoint.trace)

    record.update(reopen)
    if record.head.checkpoint == chunks:
        log.info("publishing a kept workspace again")
        record.discard(ended.checkpoint)
    else:
        record.discard(chunks)


def _forget_publishing(trace: TaskTrace) -> None:
    for name in ("outputs", "failure", "failed_phase"):
        trace.ClearField(name)
    del trace.phases[sum(each.phase <= Phase.PHASE_PUBLISHING for each in trace.phases) :]
