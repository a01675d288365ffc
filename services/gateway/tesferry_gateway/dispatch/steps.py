"""An attempt's steps, all through the planner's task API. Any replica may repeat any of them.

They run as jobs on threads, so that the dispatcher never waits for one.
"""

import math
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import structlog

from tesferry import CanceledError, CancelToken, Client, ServiceError, TesferryError, engines
from tesferry.backend_parameters import placement_of
from tesferry.errors import describe, failure
from tesferry.process.clock import Backoff, Clock
from tesferry.process.logs import crash_fields
from tesferry.tasks import task_log
from tesferry.v1.events_pb2 import Wait, WaitKind
from tesferry.v1.failure_pb2 import Failure, Reason
from tesferry.v1.planner_pb2 import (
    GetTaskResponse,
    Phase,
    TaskStatus,
    TaskTrace,
    WatchTasksResponse,
)
from tesferry.v1.stored_pb2 import Checkpoint
from tesferry.v1.task_pb2 import State, TaskLog
from tesferry_gateway import metrics
from tesferry_gateway.admission import own_problems
from tesferry_gateway.database.connections import Database
from tesferry_gateway.dispatch import more_memory
from tesferry_gateway.needs import Standing, standing_of
from tesferry_gateway.settings import Settings
from tesferry_gateway.tasks.archives import Archives
from tesferry_gateway.tasks.attempts import Attempt, Attempts, SupersededError, kept_part
from tesferry_gateway.tasks.history import TASK_ID_PREFIX, StoredTask
from tesferry_gateway.tasks.task_queue import TaskQueue, wait_for_config

log = structlog.get_logger()

Step = Callable[[Attempt, CancelToken], None]
T = TypeVar("T")

_THREADS_PER_STEP = 6
_CLOSING_SECONDS = 2
_EXPIRING_SECONDS = 2
_PROGRESS_SECONDS = 8
# How long the stream may lag behind the planner's own answer about a task.
_LAG_SECONDS = 30
_KEPT_REVIEW_SECONDS = 2
_LOST_NODE_RETRIES = 2
_PLANNER_IS_SILENT = "The planner does not answer, so this is the last that was heard of the task."
# These would fail every queued task alike, and the operator can fix them while tasks wait.
_OPERATORS_FAULTS = {
    Reason.REASON_UNAUTHENTICATED,
    Reason.REASON_ACCESS_DENIED,
    Reason.REASON_INVALID_CONFIG,
    Reason.REASON_NOT_CONFIGURED,
}
_RECORD_IS_GONE = failure(
    Reason.REASON_NOT_FOUND,
    "The planner has no record of the task, so its result is unknown. The record or its team was "
    "deleted, or the gateway's database was restored from a backup that is older than its end.",
    remedy="Look for its outputs, and submit it again if they are missing.",
)


@dataclass(frozen=True)
class Job:
    attempt: Attempt
    step: Step
    cancel: CancelToken
    succeeded: Future[bool]


class Jobs:
    """At most one job for each attempt. Only the dispatcher's thread calls these methods.

    Each team has threads of its own for each kind of step, so a slow team or kind delays no other.
    After a step fails, it does not start again for that attempt until a pause has passed, which
    doubles each time.
    """

    def __init__(self, threads_per_step: int, wake: Callable[[], None], clock: Clock) -> None:
        self.running: dict[str, Job] = {}
        self._threads_per_step = threads_per_step
        self._wake = wake
        self._clock = clock
        self._pools: dict[tuple[str, Step], ThreadPoolExecutor] = {}
        self._pauses: dict[tuple[str, Step], tuple[Backoff, float]] = {}

    def start(self, attempt: Attempt, step: Step) -> None:
        """Does nothing if the attempt has a job already, or this step is pausing."""
        _, resume_at = self._pauses.get((attempt.id, step), (None, 0))
        if attempt.id in self.running or self._clock.monotonic() < resume_at:
            return
        if (kind := (attempt.team, step)) not in self._pools:
            self._pools[kind] = ThreadPoolExecutor(self._threads_per_step, step.__name__)
        cancel = CancelToken()
        succeeded = self._pools[kind].submit(_run, step, attempt, cancel)
        succeeded.add_done_callback(lambda _: self._wake())
        self.running[attempt.id] = Job(attempt, step, cancel, succeeded)

    def collect_finished(self) -> None:
        """Call this before reading the attempts, so that what is read includes each job's work."""
        for job in [job for job in self.running.values() if job.succeeded.done()]:
            del self.running[job.attempt.id]
            key = job.attempt.id, job.step
            backoff, _ = self._pauses.pop(key, (Backoff(first=1, longest=10), 0))
            if not job.succeeded.result():
                self._pauses[key] = backoff, self._clock.monotonic() + backoff.next_pause()

    def forget_all_but(self, attempt_ids: Collection[str]) -> None:
        self._pauses = {key: each for key, each in self._pauses.items() if key[0] in attempt_ids}

    def wait(self, seconds: float) -> None:
        wait([job.succeeded for job in self.running.values()], seconds)

    def close(self) -> None:
        for job in self.running.values():
            job.cancel.cancel()
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)


def _run(step: Step, attempt: Attempt, cancel: CancelToken) -> bool:
    with structlog.contextvars.bound_contextvars(task_id=attempt.id, team=attempt.team):
        try:
            step(attempt, cancel)
        except (SupersededError, CanceledError):
            return True
        except TesferryError as error:
            log.warning("a step will be tried again", step=step.__name__, cause=str(error))
            return False
        except Exception as error:
            log.error("a step failed unexpectedly", step=step.__name__, **crash_fields(error))
            return False
    return True


class PlannerFeed:
    """The planner's tasks, as one WatchTasks stream tells of them.

    It follows the stream on a thread, and calls `wake` after each change, until it is closed.
    """

    def __init__(self, client: Client, wake: Callable[[], None], clock: Clock) -> None:
        self.statuses: dict[str, TaskStatus] = {}
        self.is_whole = False
        """Whether `statuses` has every task, but for those that were submitted just now."""
        self.is_reachable = False
        """Whether the planner answers, if only with a refusal."""
        self.problem = ""
        self._client = client
        self._wake = wake
        self._closed = CancelToken()
        self._backoff = Backoff(0.25, 2, clock)
        threading.Thread(target=self._follow, name="planner-feed", daemon=True).start()

    def close(self) -> None:
        self._closed.cancel()

    def _follow(self) -> None:
        with suppress(CanceledError):
            while True:
                try:
                    self._client.watch_tasks(
                        self._apply, id_prefix=TASK_ID_PREFIX, cancel=self._closed
                    )
                except TesferryError as error:
                    self._closed.check()
                    log.warning("cannot follow the planner's tasks", cause=str(error))
                    self.is_whole, self.is_reachable = False, not error.retryable
                    self.problem = str(error)
                except Exception as error:
                    self._closed.check()
                    log.error(
                        "following the planner's tasks failed unexpectedly", **crash_fields(error)
                    )
                    self.is_whole = False
                self._backoff.sleep(self._closed)

    def _apply(self, response: WatchTasksResponse) -> None:
        if response.snapshot_start:
            self.is_whole, self.statuses = False, {}
        for status in response.statuses:
            # A copy, since a part of a message keeps all of that message in memory.
            self.statuses[status.task_id] = TaskStatus.FromString(status.SerializeToString())
        for task_id in response.released_ids:
            self.statuses.pop(task_id, None)
        self.is_whole |= response.snapshot_end
        self.is_reachable, self.problem = True, ""
        self._backoff.reset()
        self._wake()


class AttemptSteps:
    """Only the dispatcher's thread calls it, but for `with_progress`. The steps run as `jobs`."""

    def __init__(
        self,
        database: Database,
        settings: Settings,
        queue: TaskQueue,
        client: Client,
        wake: Callable[[], None],
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._queue = queue
        self.jobs = Jobs(_THREADS_PER_STEP, wake, clock)
        self._attempts = Attempts(database)
        self.archives = Archives(database, client, settings.max_logs_bytes, clock)
        self._settings = settings
        self._client = client
        self._wake = wake
        self._feed: PlannerFeed | None = None
        # What has been done for each attempt, kept only to save doing it again.
        self._saved: dict[str, object] = {}
        self._answered: dict[str, float] = {}
        self._canceled: set[str] = set()
        self._unknown: set[str] | None = None
        """The planner's tasks that the database lacks. None until the two have been compared."""
        self._kept_review_due = 0.0

    def reconcile(self) -> None:
        """Once for each leader, take up what the planner has and the database does not know.

        The database may be a restored backup. Nothing is submitted before this, so nothing that
        the planner has runs twice. What cannot be taken up is reported.
        """
        if not (self._feed and self._feed.is_whole):
            return
        statuses = self._feed.statuses
        if self._unknown is None:
            known, unknown = self._attempts.sent_ids(), set()
            for attempt_id, status in sorted(statuses.copy().items()):
                is_passing = status.phase in (Phase.PHASE_SUBMITTING, Phase.PHASE_RELEASING)
                if not (attempt_id in known or is_passing or self._queue.adopt(attempt_id)):
                    unknown.add(attempt_id)
                    _report_unknown(status)
            self._unknown = unknown
        metrics.unknown_tasks.set(sum(each in statuses for each in self._unknown))

    def release_unknown(self, ended_before: datetime) -> None:
        """Release old tasks that the database lacks, unless they keep the only copy of outputs.

        Only on one machine, where the planner has no other caller who could do so.
        """
        if self._queue.capacity.is_cluster or not (self._feed and self._unknown):
            return
        statuses = filter(None, map(self._feed.statuses.get, self._unknown))
        # The next pass goes on with what is left.
        with suppress(TesferryError), self._clock.canceled_after(_EXPIRING_SECONDS) as deadline:
            for status in statuses:
                is_old = status.end_time.ToDatetime(UTC) < ended_before
                has_outputs = status.keeps_workspace or status.kept_workspace.has_outputs
                if status.HasField("end_time") and is_old and not has_outputs:
                    self._client.release(status.task_id, cancel=deadline)

    def outdated_kept(self) -> list[Attempt]:
        """The kept attempts of which the planner says something other than the database does."""
        feed, now = self._feed, self._clock.monotonic()
        if not (feed and feed.is_whole) or now < self._kept_review_due:
            return []
        self._kept_review_due = now + _KEPT_REVIEW_SECONDS
        return [
            each
            for each in self._attempts.kept()
            if not each.kept or each.kept != kept_part(feed.statuses.get(each.id, TaskStatus()))
        ]

    def advance(self, attempts: Sequence[Attempt]) -> None:
        """Start the next step of each unreleased attempt, whichever replica took the last."""
        feed = self._feed = self._feed or PlannerFeed(self._client, self._wake, self._clock)
        metrics.planner_connected.set(feed.is_whole)
        submitting, pauses = set(), self._queue.pauses.all()
        for attempt in attempts:
            step = self._next_step(attempt, feed)
            if step == self.submit:  # One at a time for each owner, which keeps their order.
                is_paused = any(each.covers(attempt.team) for each in pauses)
                if is_paused or (attempt.team, attempt.owner) in submitting:
                    continue
                if more_memory.lacks_room(attempt, attempts, self._queue.capacity):
                    continue
                submitting.add((attempt.team, attempt.owner))
                if not self._has_room_to_submit(attempt):
                    continue
            job = self.jobs.running.get(attempt.id)
            if job and job.step == self.submit and attempt.is_canceling:
                job.cancel.cancel()
            if step:
                self.jobs.start(attempt, step)

    def with_progress(self, attempt: Attempt, found: StoredTask) -> StoredTask:
        """The task with what its submitted attempt is doing now. It may take a few seconds."""
        try:
            with self._clock.canceled_after(_PROGRESS_SECONDS) as deadline:
                live = self._client.inspect(attempt.id, live=True, cancel=deadline)
        except TesferryError:
            return replace(found, wait=_held_back(_PLANNER_IS_SILENT).wait)
        wait = live.status.wait
        if not (wait.kind or live.trace.phases):
            kind, since = WaitKind.WAIT_KIND_START, live.status.create_time
            wait = Wait(kind=kind, cause="No worker has begun on it yet.", since=since)
        log = found.task.logs[-1] if found.task.logs else found.task.logs.add()
        for latest in live.task.logs[-1:]:
            log.logs.extend(latest.logs)
            log.system_logs.extend([e for e in latest.system_logs if e not in log.system_logs])
        return replace(found, trace=live.trace, wait=wait)

    def stand_by(self) -> None:
        """Another replica leads."""
        if self._feed:
            self._feed.close()
        self._feed = self._unknown = None
        metrics.unknown_tasks.set(0)
        self._saved, self._answered, self._canceled = {}, {}, set()
        metrics.planner_connected.set(False)
        for job in self.jobs.running.values():
            job.cancel.cancel()

    def close(self) -> None:
        self.stand_by()
        self.jobs.wait(_CLOSING_SECONDS)
        self.jobs.close()

    def _has_room_to_submit(self, attempt: Attempt) -> bool:
        """A submit holds a database connection, so few run at once. Each team can have one."""
        teams = [job.attempt.team for job in self.jobs.running.values() if job.step == self.submit]
        is_running = attempt.id in self.jobs.running
        return is_running or attempt.team not in teams or len(teams) < _THREADS_PER_STEP

    def _next_step(self, attempt: Attempt, feed: PlannerFeed) -> Step | None:
        if attempt.release_at:
            return self.review if attempt.release_at > datetime.now(UTC) else self.release
        if feed.statuses and not feed.problem and self._unknown is None:
            return None  # `reconcile` comes first.
        status = _status_in(feed, attempt)
        if status is not None:
            self._answered.pop(attempt.id, None)
            if status.HasField("end_time"):
                return self.finish
        if attempt.is_canceling and attempt.id not in self._canceled:
            return self.cancel
        if status is not None and status.phase != Phase.PHASE_SUBMITTING:
            is_saved = self._saved.get(attempt.id) == self._saved_part(status)
            return None if is_saved else self.save_status
        if attempt.is_submitted or attempt.is_canceling:
            answered = self._answered.get(attempt.id, -math.inf)
            may_lag = self._clock.monotonic() - answered < _LAG_SECONDS
            is_lacking = feed.is_whole and self._unknown is not None and status is None
            return self.look_up if is_lacking and not may_lag else None
        if feed.is_reachable and (feed.problem or self._unknown is not None):
            return self.submit
        is_saved = self._saved.get(attempt.id) == self._saved_part(_held_back(feed.problem))
        return self.save_status if feed.problem and not is_saved else None

    def submit(self, attempt: Attempt, cancel: CancelToken) -> None:
        task = self._attempts.request(attempt)
        # The machine may have shrunk since the task was accepted.
        if not attempt.sent_at and (problems := list(own_problems(task, self._queue.capacity))):
            self._end_unreported(attempt, State.SYSTEM_ERROR, problems)
            return
        with self._attempts.sending(attempt):
            problem = None
            try:
                status = self._client.submit(
                    task,
                    cancel=cancel,
                    team=attempt.team,
                    keep_until_released=True,
                    owner=attempt.owner,
                )
            except CanceledError:
                raise
            except TesferryError as error:
                problem = error
        if problem is None:
            self._answered[attempt.id] = self._clock.monotonic()
            self._save(attempt, status, is_submitted=True, hold=None)
        elif _is_fault_of_config(problem):
            held = TaskStatus(state=State.QUEUED, wait=wait_for_config(str(problem)))
            self._save(attempt, held, hold=str(problem))
            raise problem
        elif _is_transient(problem):
            self._save(attempt, _held_back(str(problem)), hold=None)
            raise problem
        else:
            self._end_unreported(attempt, State.SYSTEM_ERROR, problem.failures)

    def save_status(self, attempt: Attempt, cancel: CancelToken) -> None:
        if not (feed := self._feed):
            return
        status = _status_in(feed, attempt)
        if status is None and not attempt.is_submitted:
            self._save(attempt, _held_back(feed.problem))
        elif status is not None and not status.HasField("end_time"):
            self._save(attempt, status, is_submitted=True, hold=None)

    def look_up(self, attempt: Attempt, cancel: CancelToken) -> None:
        """Ask after an attempt that the stream lacks. The stream may only be lagging."""
        if (status := _unless_gone(self._client.status, attempt.id)) is None:
            self._end_gone(attempt)
        elif status.phase not in (Phase.PHASE_SUBMITTING, Phase.PHASE_RELEASING):
            self._answered[attempt.id] = self._clock.monotonic()
            self._attempts.record(attempt, is_submitted=True)

    def cancel(self, attempt: Attempt, cancel: CancelToken) -> None:
        """The planner may refuse this too for a held attempt, whose release stops it if need be."""
        if attempt.sent_at and not attempt.hold and _unless_gone(self._client.cancel, attempt.id):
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
        result = task_log.checkpoint_of(task, ended.trace)
        most_gb = self._settings.retry_memory_gb_by_team.get(attempt.team, 0)
        ram_gb = more_memory.next_ram_gb(ended, min(most_gb, self._queue.capacity.memory_gb))
        losses = attempt.ordinal - attempt.memory_retries  # With this attempt, if it was lost.
        if (ram_gb or losses <= self._retries_of(ended)) and not attempt.is_canceling:
            self._attempts.retry(attempt, result, describe(status.failure), ram_gb)
        else:
            keep_for = self._keep_for(status)
            self.archives.collect(attempt, ended, cancel)
            self._attempts.end(
                attempt, status.state, result, keep_for, status.interruption, kept_part(status)
            )

    def review(self, attempt: Attempt, cancel: CancelToken) -> None:
        """Follow a kept workspace that has given way, or that was republished at the planner."""
        if (status := _unless_gone(self._client.status, attempt.id)) is None:
            self._attempts.discard(attempt)
        elif _was_republished(attempt, status):
            self._attempts.reopen(attempt)
        elif kept := kept_part(status):
            self._attempts.note_kept(attempt, kept)
        else:
            self._attempts.discard(attempt)

    def release(self, attempt: Attempt, cancel: CancelToken) -> None:
        """A workspace is kept anew at each end, and a restored database may not know the last."""
        status = _unless_gone(self._client.status, attempt.id) if attempt.kept else None
        if status and _was_republished(attempt, status):
            self._attempts.reopen(attempt)
            return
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
        self._saved.pop(attempt.id, None)
        self._answered.pop(attempt.id, None)
        self._canceled.discard(attempt.id)

    def _retries_of(self, ended: GetTaskResponse) -> int:
        """Outputs that can still be published are never given up for another attempt."""
        if not ended.status.interruption or ended.status.keeps_workspace:
            return 0
        if self._settings.lost_node_retries is not None:
            return self._settings.lost_node_retries
        task, phases = ended.task, ended.trace.phases
        has_begun = task.logs[-1].logs or any(e.phase >= Phase.PHASE_EXECUTING for e in phases)
        may_repeat = not has_begun or placement_of(task).preemptible or engines.recognise(task)
        return _LOST_NODE_RETRIES if may_repeat else 0

    def _keep_for(self, status: TaskStatus) -> timedelta:
        if not kept_part(status):
            return timedelta()
        has_failed = not status.kept_workspace.has_outputs
        return self._settings.keep_failed if has_failed else self._settings.keep_unpublished

    def _save(self, attempt: Attempt, status: TaskStatus, **columns: object) -> None:
        saved = Checkpoint(wait=status.wait if status.HasField("wait") else None)
        if status.state != State.QUEUED:
            saved.log.start_time = status.create_time.ToJsonString()
        part = self._saved_part(status)
        standing = part[-1]
        # A repeated submit can answer that the task has ended. Only `finish` may say so.
        # And one that waits to be republished must not read QUEUED, as if it had never run.
        state = State.RUNNING if standing.has_executed else status.state
        self._attempts.save_status(
            attempt, state, saved, status.phase, standing=standing, **columns
        )
        self._saved[attempt.id] = part

    def _saved_part(self, status: TaskStatus) -> tuple[State.ValueType, Wait, Standing]:
        return status.state, status.wait, standing_of(status, self._clock.now())

    def _end_gone(self, attempt: Attempt) -> None:
        if attempt.is_canceling and not attempt.is_submitted:
            canceled = failure(Reason.REASON_CANCELED, "The task was canceled.")
            self._end_unreported(attempt, State.CANCELED, [canceled])
        else:
            self._end_unreported(attempt, State.SYSTEM_ERROR, [_RECORD_IS_GONE])

    def _end_unreported(
        self, attempt: Attempt, state: State.ValueType, causes: Sequence[Failure]
    ) -> None:
        log = TaskLog(end_time=task_log.now(), system_logs=map(describe, causes))
        self._attempts.end(attempt, state, Checkpoint(log=log, trace=TaskTrace(failure=causes[0])))


def _held_back(cause: str) -> TaskStatus:
    """The status of an attempt that the planner does not have yet."""
    return TaskStatus(state=State.QUEUED, wait=Wait(kind=WaitKind.WAIT_KIND_PLANNER, cause=cause))


def _status_in(feed: PlannerFeed, attempt: Attempt) -> TaskStatus | None:
    """A submit that the planner undoes looks like a task that has ended and is being released."""
    status = feed.statuses.get(attempt.id)
    is_undone = status and status.phase == Phase.PHASE_RELEASING and not attempt.is_submitted
    return None if is_undone else status


def _was_republished(attempt: Attempt, status: TaskStatus) -> bool:
    if status.phase == Phase.PHASE_RELEASING:
        return False
    if attempt.kept:
        return status.end_time != TaskStatus.FromString(attempt.kept).end_time
    return State.Name(status.state) != attempt.state


def _report_unknown(status: TaskStatus) -> None:
    log.warning(
        "the planner has a task that this gateway does not know",
        task_id=status.task_id,
        state=State.Name(status.state),
        kept_in=status.kept_workspace.place,
        remedy="copy out any outputs that it keeps. On Kubernetes, see `tesferry status`, and "
        "`tesferry release` to delete it. On one machine it goes after Gateway.Retention, unless "
        "it keeps outputs",
    )


def _is_fault_of_config(error: TesferryError) -> bool:
    """Whether the planner blames its own setup. Only the config's fields begin with a capital."""
    if isinstance(error, ServiceError) or error.retryable:
        return False
    return error.reason in _OPERATORS_FAULTS and not error.failures[0].field[:1].islower()


def _is_transient(error: TesferryError) -> bool:
    faults_of_connection = {*_OPERATORS_FAULTS, Reason.REASON_CANCELED}
    is_connection = isinstance(error, ServiceError) and error.reason in faults_of_connection
    return error.retryable or is_connection


def _unless_gone(call: Callable[[str], T], task_id: str) -> T | None:
    try:
        return call(task_id)
    except TesferryError as error:
        if error.reason != Reason.REASON_NOT_FOUND:
            raise
        return None
