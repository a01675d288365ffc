"""Attempts on Kubernetes, through the planner. Every step may be repeated, by any replica."""

import math
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from tesferry import CanceledError, CancelToken, Client, ServiceError, TesferryError
from tesferry.errors import describe, failure
from tesferry.process.cancellation import canceled_after
from tesferry.v1.failure_pb2 import Failure, Reason
from tesferry.v1.planner_pb2 import Phase, TaskStatus, TaskTrace
from tesferry.v1.stored_pb2 import Checkpoint
from tesferry.v1.task_pb2 import State, TaskLog
from tesferry_gateway import metrics
from tesferry_gateway.database.connections import Database
from tesferry_gateway.dispatch.jobs import Jobs, Step
from tesferry_gateway.dispatch.planner_feed import PlannerFeed
from tesferry_gateway.settings import Settings
from tesferry_gateway.tasks.attempts import Attempt, Attempts
from tesferry_gateway.tasks.progress import Progress, awaiting_bucket
from tesferry_worker import task_log
from tesferry_worker.checkpoints import checkpoint_of

T = TypeVar("T")

_THREADS_PER_STEP = 6
_CLOSING_SECONDS = 2
_PROGRESS_SECONDS = 8
# How long the stream may lag behind the planner's own answer about a task.
_LAG_SECONDS = 30
_PLANNER_IS_SILENT = "The planner does not answer, so this is the last that was heard of the task."
# These would fail every queued task alike, and the operator can mend them while tasks wait.
_OPERATORS_FAULTS = {Reason.REASON_UNAUTHENTICATED, Reason.REASON_ACCESS_DENIED}
_RECORD_IS_GONE = (
    "The cluster has no record of the task, so its result is unknown. The record or its team was "
    "deleted, or it outlived Kubernetes.RecordTTL while no gateway was running. Submit the task "
    "again."
)


class ClusterBackend:
    def __init__(
        self, database: Database, settings: Settings, client: Client, wake: Callable[[], None]
    ) -> None:
        self.jobs = Jobs(_THREADS_PER_STEP, wake)
        self._attempts = Attempts(database)
        self._settings = settings
        self._client = client
        self._wake = wake
        self._feed: PlannerFeed | None = None
        # What has been done for each attempt, kept only to save doing it again.
        self._shown: dict[str, tuple[State.ValueType, str]] = {}
        self._answered: dict[str, float] = {}
        self._canceled: set[str] = set()

    def advance(self, attempts: Sequence[Attempt]) -> None:
        feed = self._feed = self._feed or PlannerFeed(self._client, self._wake)
        metrics.planner_connected.set(feed.is_whole)
        submitting = set()
        for attempt in attempts:
            step = self._next_step(attempt, feed)
            if step == self.submit:  # One at a time for each owner, which keeps their order.
                if (attempt.team, attempt.owner) in submitting:
                    continue
                submitting.add((attempt.team, attempt.owner))
            job = self.jobs.running.get(attempt.id)
            if job and job.step == self.submit and attempt.is_canceling:
                job.cancel.cancel()
            if step:
                self.jobs.start(attempt, step)

    def progress(self, attempt: Attempt) -> Progress:
        if not attempt.is_submitted:
            return Progress(is_held_back=True)
        try:
            with canceled_after(_PROGRESS_SECONDS) as deadline:
                live = self._client.inspect(attempt.id, live=True, cancel=deadline)
        except TesferryError:
            return Progress(_PLANNER_IS_SILENT)
        logs, status = live.task.logs, live.status
        snapshot = Checkpoint(log=logs[-1] if logs else None, trace=live.trace)
        if awaited := status.waiting.files:
            return Progress(awaiting_bucket(status.waiting.count, awaited[0]), snapshot)
        is_running = status.detail.endswith(" is running")  # The log says so too.
        return Progress("" if is_running else status.detail, snapshot)

    def stand_by(self) -> None:
        if self._feed:
            self._feed.close()
        self._feed = None
        self._shown, self._answered, self._canceled = {}, {}, set()
        metrics.planner_connected.set(False)
        for job in self.jobs.running.values():
            job.cancel.cancel()

    def close(self) -> None:
        self.stand_by()
        self.jobs.wait(_CLOSING_SECONDS)
        self.jobs.close()

    def _next_step(self, attempt: Attempt, feed: PlannerFeed) -> Step | None:
        if attempt.release_at:
            return self.release
        status = _status_in(feed, attempt)
        if status is not None:
            self._answered.pop(attempt.id, None)
            if status.HasField("end_time"):
                return self.finish
        if attempt.is_canceling and attempt.id not in self._canceled:
            return self.cancel
        if status is not None and status.phase != Phase.PHASE_SUBMITTING:
            is_shown = self._shown.get(attempt.id) == (status.state, status.detail)
            return None if is_shown else self.show_status
        if attempt.is_submitted or attempt.is_canceling:
            may_lag = time.monotonic() - self._answered.get(attempt.id, -math.inf) < _LAG_SECONDS
            return self.look_up if feed.is_whole and status is None and not may_lag else None
        if feed.is_reachable:
            return self.submit
        is_shown = self._shown.get(attempt.id) == (State.QUEUED, feed.problem)
        return self.show_status if feed.problem and not is_shown else None

    def submit(self, attempt: Attempt, cancel: CancelToken) -> None:
        if attempt.sent_at and datetime.now(UTC) - attempt.sent_at > self._settings.record_ttl:
            # That submit may have run the task, and its record may have expired since.
            self.look_up(attempt, cancel)
            return
        task = self._attempts.request(attempt)
        with self._attempts.sending(attempt):
            refusal = None
            try:
                status = self._client.submit(task, cancel=cancel, team=attempt.team)
            except CanceledError:
                raise
            except TesferryError as error:
                refusal = error
        if refusal is None:
            self._answered[attempt.id] = time.monotonic()
            self._show(attempt, status, is_submitted=True)
        elif _may_pass(refusal):
            self._show(attempt, TaskStatus(state=State.QUEUED, detail=str(refusal)))
            raise refusal
        else:
            self._end_unreported(attempt, State.SYSTEM_ERROR, refusal.failures)

    def show_status(self, attempt: Attempt, cancel: CancelToken) -> None:
        if not (feed := self._feed):
            return
        status = _status_in(feed, attempt)
        if status is None and not attempt.is_submitted:
            self._show(attempt, TaskStatus(state=State.QUEUED, detail=feed.problem))
        elif status is not None and not status.HasField("end_time"):
            self._show(attempt, status, is_submitted=True)

    def look_up(self, attempt: Attempt, cancel: CancelToken) -> None:
        """Ask after an attempt that the stream lacks. The stream may only be lagging."""
        if (status := _unless_gone(self._client.status, attempt.id)) is None:
            self._end_gone(attempt)
        elif status.phase not in (Phase.PHASE_SUBMITTING, Phase.PHASE_RELEASING):
            self._answered[attempt.id] = time.monotonic()
            self._attempts.record(attempt, is_submitted=True)

    def cancel(self, attempt: Attempt, cancel: CancelToken) -> None:
        if attempt.sent_at and _unless_gone(self._client.cancel, attempt.id):
            self._canceled.add(attempt.id)
        else:
            self._end_gone(attempt)

    def finish(self, attempt: Attempt, cancel: CancelToken) -> None:
        """Store the final log, which alone makes the attempt due for release."""
        if (ended := _unless_gone(self._client.inspect, attempt.id)) is None:
            self._end_gone(attempt)
            return
        task, status = ended.task, ended.status
        if not status.HasField("end_time"):  # The stream still shows a submit that was undone.
            return
        if not task.logs:
            task.logs.add()
        may_retry = attempt.ordinal <= self._settings.lost_node_retries and not attempt.is_canceling
        if status.interruption and may_retry:
            self._attempts.retry(attempt, " ".join(task.logs[-1].system_logs[-1:]))
        else:
            keep_for = self._settings.keep_workspaces if status.keeps_workspace else timedelta()
            result = checkpoint_of(task, ended.trace)
            self._attempts.end(attempt, status.state, result, keep_for, status.interruption)

    def release(self, attempt: Attempt, cancel: CancelToken) -> None:
        if self._attempts.is_being_sent(attempt):
            raise ServiceError(Reason.REASON_UNAVAILABLE, "another replica is still submitting it.")
        try:
            if attempt.sent_at:
                self._client.release(attempt.id)
        except TesferryError as error:
            if error.reason == Reason.REASON_REJECTED and not attempt.is_submitted:
                self._client.cancel(attempt.id)  # A submit that seemed to have failed got through.
            if error.reason != Reason.REASON_NOT_CONFIGURED or attempt.is_submitted:
                raise
        self._attempts.forget(attempt)
        self._shown.pop(attempt.id, None)
        self._answered.pop(attempt.id, None)
        self._canceled.discard(attempt.id)

    def _show(self, attempt: Attempt, status: TaskStatus, **columns: object) -> None:
        log = TaskLog(system_logs=[status.detail] if status.detail else [])
        if status.state != State.QUEUED:
            log.start_time = status.create_time.ToJsonString()
        # A repeated submit can answer that the task has ended. Only `finish` may say so.
        state = State.RUNNING if status.HasField("end_time") else status.state
        self._attempts.show(attempt, state, Checkpoint(log=log), **columns)
        self._shown[attempt.id] = status.state, status.detail

    def _end_gone(self, attempt: Attempt) -> None:
        if attempt.is_canceling and not attempt.is_submitted:
            canceled = failure(Reason.REASON_CANCELED, "The task was canceled.")
            self._end_unreported(attempt, State.CANCELED, [canceled])
        else:
            gone = failure(Reason.REASON_NOT_FOUND, _RECORD_IS_GONE)
            self._end_unreported(attempt, State.SYSTEM_ERROR, [gone])

    def _end_unreported(
        self, attempt: Attempt, state: State.ValueType, causes: Sequence[Failure]
    ) -> None:
        log = TaskLog(end_time=task_log.now(), system_logs=map(describe, causes))
        self._attempts.end(attempt, state, Checkpoint(log=log, trace=TaskTrace(failure=causes[0])))


def _status_in(feed: PlannerFeed, attempt: Attempt) -> TaskStatus | None:
    """A submit that the planner undoes looks like a task that has ended and is being released."""
    status = feed.statuses.get(attempt.id)
    is_undone = status and status.phase == Phase.PHASE_RELEASING and not attempt.is_submitted
    return None if is_undone else status


def _may_pass(error: TesferryError) -> bool:
    is_connection = isinstance(error, ServiceError) and error.reason in (
        Reason.REASON_INVALID_CONFIG,
        Reason.REASON_CANCELED,
    )
    return error.retryable or is_connection or error.reason in _OPERATORS_FAULTS


def _unless_gone(call: Callable[[str], T], task_id: str) -> T | None:
    try:
        return call(task_id)
    except TesferryError as error:
        if error.reason != Reason.REASON_NOT_FOUND:
            raise
        return None
