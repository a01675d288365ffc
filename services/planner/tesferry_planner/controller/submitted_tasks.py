"""One team's submitted tasks: the planner's Kubernetes calls, below gRPC."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import structlog

from tesferry.errors import CanceledError, ClusterError, quoted
from tesferry.process.cancellation import CancelToken
from tesferry.v1.config_pb2 import Config
from tesferry.v1.failure_pb2 import Failure, Reason
from tesferry.v1.planner_pb2 import (
    GetTaskRequest,
    GetTaskResponse,
    ListTasksRequest,
    ListTasksResponse,
    Phase,
    TaskStatus,
    TaskTrace,
)
from tesferry.v1.stored_pb2 import Checkpoint, TaskHead
from tesferry.v1.task_pb2 import State, Task
from tesferry_kube import live_reports, names, pods, records
from tesferry_kube.api import Api, tolerating
from tesferry_kube.lease import Lease
from tesferry_kube.records import Record
from tesferry_kube.settings import jobs_namespace, with_defaults
from tesferry_planner import metrics
from tesferry_planner.controller import admission, cleanup, leader, republishing
from tesferry_planner.controller.checks import missing_permissions, required_verbs
from tesferry_planner.controller.feed import Feed
from tesferry_planner.controller.reconcile import Reconciler
from tesferry_planner.controller.supervision import supervise
from tesferry_planner.controller.views import LiveView
from tesferry_worker.checkpoints import restore

log = structlog.get_logger()

_EMBEDDED_WATCH_SECONDS = 3
_RELEASE_SECONDS = 20


class Tasks:
    """It connects at the first call that needs to, so having no cluster fails only such calls.

    Without `start_controller` it is embedded in a command. It then reconciles a task only while a
    call waits for it, and only if no other planner has the Lease.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._section = with_defaults(config).kubernetes
        self._lock = threading.RLock()
        self._connected: Api | None = None
        self._running_feed: Feed | None = None
        self._election: threading.Thread | None = None
        self._is_permitted = False
        self._closed = CancelToken()
        self._embedded_lock = threading.Lock()
        self._embedded = Reconciler(self._section, LiveView(), wake=lambda name: None)

    def close(self) -> None:
        self._closed.cancel()
        if self._election:
            self._election.join()
        self._embedded.close()
        if self._connected:
            self._connected.close()

    def start_controller(self) -> None:
        """Without a cluster there is nothing to control, and this does nothing."""
        with tolerating(Reason.REASON_NOT_CONFIGURED):
            arguments = (self._api, self.feed, self._section, self._closed)
            self._election = leader.start_thread(leader.stand_for_election, *arguments)
            if self._section.storage.persistent_volume_templates:
                leader.start_thread(self._keep_deleting_orphans)

    def submit(self, task: Task, cancel: CancelToken) -> TaskStatus:
        self._require_permissions()
        return admission.submit(self._api, task, self._config, self._running_feed, cancel)

    def has(self, task_id: str) -> bool:
        return Record.find(self._api, task_id) is not None

    def saw(self, task_id: str) -> bool:
        """A guess at `has`, which costs no request."""
        feed = self._running_feed
        return bool(feed and feed.heads.get(names.object_name("task", task_id)))

    def page(self, request: ListTasksRequest) -> ListTasksResponse:
        response = ListTasksResponse(next_page_token=request.page_token)
        while True:
            heads, response.next_page_token, _ = self._api.page(
                "ConfigMap", records.HEADS, request.page_size, response.next_page_token
            )
            response.statuses.extend(
                record.head.status
                for record in Record.each(self._api, heads)
                if record.task_id.startswith(request.id_prefix)
                and (not request.states or record.head.status.state in request.states)
            )
            if response.statuses or not response.next_page_token:
                return response

    def get(self, request: GetTaskRequest, cancel: CancelToken) -> GetTaskResponse:
        record = Record.require(self._api, request.task_id)
        if request.status_only:
            return GetTaskResponse(status=record.head.status)
        if record.head.status.phase == Phase.PHASE_SUBMITTING:
            raise admission.busy(record)
        task = Task(id=record.task_id) if request.live else record.submission().task
        report = live_reports.request(record, cancel) if request.live else None
        checkpoint = report or record.checkpoint()
        restore(task, checkpoint)
        status = record.head.status
        task.state, task.creation_time = status.state, status.create_time.ToJsonString()
        if record.has_ended:
            attempt = task.logs[-1] if task.logs else task.logs.add()
            attempt.end_time = attempt.end_time or status.end_time.ToJsonString()
            attempt.system_logs.extend(filter(None, [record.head.cause]))
        return GetTaskResponse(status=status, task=task, trace=_trace(record.head, checkpoint))

    def watch(self, task_id: str, cancel: CancelToken) -> Iterator[TaskStatus]:
        record = Record.require(self._api, task_id)
        for latest in self._follow(record, _EMBEDDED_WATCH_SECONDS, cancel):
            yield latest.head.status
            if latest.has_ended:
                return

    def cancel(self, task_id: str) -> TaskStatus:
        """A task that has no worker to stop is CANCELED in the answer already."""

        def ask(head: TaskHead) -> None:
            if not head.status.HasField("end_time"):
                head.status.state = State.CANCELING

        record = Record.require(self._api, task_id)
        record.update(ask)
        head = record.head
        if head.status.phase != Phase.PHASE_SUBMITTING and not (
            record.has_ended or head.HasField("hand_over")
        ):
            supervise(record, LiveView(), pods.StartClock(head))
        return record.head.status

    def republish(self, task_id: str) -> TaskStatus:
        record = Record.require(self._api, task_id)
        if record.has_ended and not self._election:
            self._reconcile_if_alone(record)
        return republishing.republish(record)

    def release(self, task_id: str, cancel: CancelToken) -> None:
        with tolerating(Reason.REASON_NOT_FOUND):
            record = Record.require(self._api, task_id)
            record.update(cleanup.release)
            if not record.has_ended:
                raise ClusterError(
                    Reason.REASON_REJECTED,
                    f"task {quoted(task_id)} has not ended. Watch it to its end, or cancel it.",
                    retryable=True,
                )
            deadline = time.monotonic() + _RELEASE_SECONDS
            for latest in self._follow(record, 1, cancel):
                if time.monotonic() > deadline:
                    raise admission.busy(latest)

    def _follow(self, record: Record, every: int, cancel: CancelToken) -> Iterator[Record]:
        """The record at each change, and every few seconds. Raises once it is gone."""
        if self._election:
            yield from self.feed.follow(record, cancel)
            return
        next_step = 0.0
        for _ in record.follow(every, cancel):
            if record.head.HasField("hand_over") or time.monotonic() >= next_step:
                self._reconcile_if_alone(record)
                next_step = time.monotonic() + every / 2
            yield record

    def _reconcile_if_alone(self, record: Record) -> None:
        with tolerating(Reason.REASON_ACCESS_DENIED):
            if Lease(self._api).is_taken():
                return
        with self._embedded_lock:
            self._embedded.lines.retry_some()
            self._embedded.reconcile(record)

    def _keep_deleting_orphans(self) -> None:
        with suppress(CanceledError):
            while True:
                self._closed.sleep(leader.sweep_seconds(self._section))
                try:
                    cleanup.delete_orphaned_volumes(self._api, self.feed.heads)
                except Exception as error:
                    metrics.count_failure("volumes were not swept", error)

    @property
    def feed(self) -> Feed:
        with self._lock:
            if not self._running_feed:
                self._running_feed = Feed(self._api)
                pause, report = leader.cache_pause(self._section), leader.report_cache_failure
                leader.start_thread(
                    self._running_feed.heads.run, self._api, pause, report, self._closed
                )
            return self._running_feed

    @property
    def _api(self) -> Api:
        with self._lock:
            if not self._connected:
                team_config = with_defaults(self._config) if self._config.serves_team else None
                self._connected = Api(jobs_namespace(self._config), team_config=team_config)
            return self._connected

    def _require_permissions(self) -> None:
        """A submit must be able to undo itself, so all are checked before the first object."""
        if not self._is_permitted:
            if missing := list(missing_permissions(self._api, required_verbs(self._config))):
                raise ClusterError.from_failures(missing)
            self._is_permitted = True


def _trace(head: TaskHead, checkpoint: Checkpoint) -> TaskTrace:
    """The head has each phase, and why a planner ended the task, even if no checkpoint has."""
    trace = checkpoint.trace
    if len(head.trace.phases) > len(trace.phases):
        del trace.phases[:]
        trace.phases.extend(head.trace.phases)
    if head.cause:
        trace.failure.CopyFrom(Failure(reason=head.trace.failure.reason, message=head.cause))
    return trace
