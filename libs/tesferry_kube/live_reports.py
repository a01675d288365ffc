"""A running task's log on demand, through its record.

A planner notes a request in the head, which the worker watches anyway. For a while, the worker then
stores what changes. So a task that nobody looks at costs the API server nothing, no output enters
the node's logs, and nobody needs the right to read those or to exec into a Pod.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from google.protobuf.timestamp_pb2 import Timestamp

from tesferry.errors import ClusterError
from tesferry.process.cancellation import CancelToken
from tesferry.v1.stored_pb2 import Checkpoint, LiveReport, TaskHead
from tesferry_kube.records import Record

_REQUEST_LASTS = timedelta(minutes=1)
_ANSWER_PATIENCE = timedelta(seconds=4)
_REPORT_SECONDS = 1
_POLL_SECONDS = 0.5


def request(record: Record, cancel: CancelToken) -> Checkpoint | None:
    """The worker's progress now. None if no worker has the task, or it does not answer in time."""

    def ask(head: TaskHead) -> None:
        if _has_worker(head) and _age(head.live_request) > _REQUEST_LASTS / 2:
            head.live_request.GetCurrentTime()

    record.update(ask)
    while _has_worker(record.head):
        report = record.live_report()
        if report.worker == record.head.worker and _age(report.request) < _REQUEST_LASTS:
            return report.progress
        if _age(record.head.live_request) > _ANSWER_PATIENCE:
            break
        cancel.sleep(_POLL_SECONDS)
        record.refresh()
    return None


def answer_requests(record: Record, worker: str, snapshot: Callable[[], Checkpoint]) -> None:
    """For a thread of the worker's, while another keeps `record` up to date."""
    seen, stored, due_until = Timestamp(), LiveReport(), 0.0
    while (head := record.head).worker == worker and _has_worker(head):
        if head.live_request != seen:  # Its time is by another machine's clock.
            seen, due_until = head.live_request, time.monotonic() + _REQUEST_LASTS.total_seconds()
        if time.monotonic() < due_until:
            report = LiveReport(request=seen, worker=worker, progress=snapshot())
            with suppress(ClusterError):
                if report != stored and record.store_live_report(report):
                    stored = report
        time.sleep(_REPORT_SECONDS)


def _has_worker(head: TaskHead) -> bool:
    return bool(head.worker) and not head.status.HasField("end_time")


def _age(moment: Timestamp) -> timedelta:
    return abs(datetime.now(UTC) - moment.ToDatetime(UTC))
