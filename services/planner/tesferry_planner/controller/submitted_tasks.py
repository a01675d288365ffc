"""Submitted tasks: the planner's Kubernetes calls, below gRPC."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import structlog

from tesferry.errors import ClusterError, TesferryError, quoted
from tesferry.v1.config_pb2 import Config
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import GetTaskResponse, ListTasksResponse, Phase, TaskStatus
from tesferry.v1.stored_pb2 import TaskHead
from tesferry.v1.task_pb2 import State, Task
from tesferry_kube import records
from tesferry_kube.api import Api, tolerating
from tesferry_kube.records import Record
from tesferry_kube.settings import jobs_namespace, require, with_defaults
from tesferry_planner import metrics
from tesferry_planner.controller import reconcile, submissions
from tesferry_planner.controller.checks import missing_permissions
from tesferry_worker.checkpoints import restore

log = structlog.get_logger()

_WATCH_SECONDS = 5
_RELEASE_SECONDS = 20


class Tasks:
    """It connects at the first call that needs to, so having no cluster fails only such calls."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._connecting = threading.Lock()
        self._connected: Api | None = None
        self._is_permitted = False
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        if self._connected:
            self._connected.close()

    def keep_sweeping(self) -> None:
        """Sweep until `close`. Without a cluster there is nothing to sweep, and it returns."""
        section = with_defaults(self._config).kubernetes
        while not self._closed.wait(section.sweep_interval.ToTimedelta().total_seconds()):
            try:
                reconcile.sweep(
                    self._api,
                    with_volumes=bool(section.storage.persistent_volume_templates),
                    is_stopping=self._closed.is_set,
                )
            except TesferryError as error:
                if error.reason == Reason.REASON_NOT_CONFIGURED:
                    return
                metrics.SWEEP_FAILURES.inc()
                log.warning("a sweep failed", cause=str(error))
            except Exception as error:  # Sweeps must outlive one object that is not as expected.
                metrics.SWEEP_FAILURES.inc()
                log.error("a sweep crashed", error=type(error).__name__)

    def submit(self, task: Task) -> TaskStatus:
        api = self._api
        self._require_permissions()
        if earlier := Record.find(api, task.id):
            return _repeated(earlier, task)
        submission = submissions.prepare(task, self._config, api)
        require(WorkerImage=self._config.kubernetes.worker_image)
        head, objects = submissions.first_objects(submission)
        head.status.create_time.GetCurrentTime()
        manifest = records.head_manifest(head, api.namespace)
        if not (created := api.create(manifest)):
            if earlier := Record.find(api, task.id):
                return _repeated(earlier, task)
            name = manifest["metadata"]["name"]
            raise records.name_taken("ConfigMap", name, api.get("ConfigMap", name))
        record = Record(api, created)
        try:
            for each in objects:
                record.own(each)
            record.update(_queue)
        except TesferryError:
            with suppress(TesferryError):  # A sweep finishes what cannot be undone now.
                record.update(reconcile.abandon)
                reconcile.advance(record)
            raise
        metrics.TASKS.labels("submitted").inc()
        log.info("submitted", objects=len(objects) + 1)
        return _accepted(record)

    def page(self, size: int, token: str) -> ListTasksResponse:
        heads, following, _ = self._api.page("ConfigMap", records.HEADS, size, token)
        statuses = [record.head.status for record in Record.each(self._api, heads)]
        return ListTasksResponse(statuses=statuses, next_page_token=following)

    def get(self, task_id: str, status_only: bool) -> GetTaskResponse:
        record = Record.require(self._api, task_id)
        if status_only:
            return GetTaskResponse(status=record.head.status)
        if record.head.status.phase == Phase.PHASE_SUBMITTING:
            raise _busy(record)
        task = record.submission().task
        restore(task, record.checkpoint())
        status = record.head.status
        task.state, task.creation_time = status.state, status.create_time.ToJsonString()
        if record.has_ended:
            attempt = task.logs[-1] if task.logs else task.logs.add()
            attempt.end_time = attempt.end_time or status.end_time.ToJsonString()
            attempt.system_logs.extend(filter(None, [record.head.cause]))
        return GetTaskResponse(status=status, task=task)

    def watch(self, task_id: str) -> Iterator[TaskStatus]:
        record = Record.require(self._api, task_id)
        next_look = 0.0
        for _ in record.follow(_WATCH_SECONDS):
            if time.monotonic() >= next_look:
                reconcile.supervise(record)
                next_look = time.monotonic() + _WATCH_SECONDS / 2
            yield record.head.status
            if record.has_ended:
                return

    def cancel(self, task_id: str) -> TaskStatus:
        def ask(head: TaskHead) -> None:
            if not head.status.HasField("end_time"):
                head.status.state = State.CANCELING

        record = Record.require(self._api, task_id)
        record.update(ask)
        reconcile.supervise(record)
        return record.head.status

    def release(self, task_id: str) -> None:
        with tolerating(Reason.REASON_NOT_FOUND):
            record = Record.require(self._api, task_id)
            if not record.has_ended:
                raise ClusterError(
                    Reason.REASON_REJECTED,
                    f"task {quoted(task_id)} has not ended. Watch it to its end, or cancel it.",
                    retryable=True,
                )
            record.update(reconcile.release)
            deadline = time.monotonic() + _RELEASE_SECONDS
            while not reconcile.advance(record):
                if time.monotonic() > deadline or self._closed.wait(0.5):
                    raise _busy(record)
                record.refresh()

    @property
    def _api(self) -> Api:
        with self._connecting:
            self._connected = self._connected or Api(jobs_namespace(self._config))
            return self._connected

    def _require_permissions(self) -> None:
        """A submit must be able to undo itself, so all are checked before the first object."""
        if not self._is_permitted:
            if missing := list(missing_permissions(self._api, self._config)):
                raise ClusterError.from_failures(missing)
            self._is_permitted = True


def _queue(head: TaskHead) -> None:
    if head.status.phase == Phase.PHASE_SUBMITTING:
        head.status.phase = Phase.PHASE_QUEUED


def _repeated(record: Record, task: Task) -> TaskStatus:
    if record.head.status.phase in (Phase.PHASE_SUBMITTING, Phase.PHASE_RELEASING):
        with tolerating(Reason.REASON_NOT_FOUND):
            reconcile.advance(record)
    status = _accepted(record)
    if record.head.fingerprint != submissions.fingerprint(task):
        raise ClusterError(
            Reason.REASON_CONFLICT,
            f"a different task has the id {quoted(task.id)}. Choose another, or release that one.",
            field="id",
        )
    return status


def _accepted(record: Record) -> TaskStatus:
    if record.head.status.phase in (Phase.PHASE_SUBMITTING, Phase.PHASE_RELEASING):
        raise _busy(record)
    return record.head.status


def _busy(record: Record) -> ClusterError:
    status = record.head.status
    doing = "submitted" if status.phase == Phase.PHASE_SUBMITTING else "released"
    detail = f": {status.detail}" if status.detail else ""
    return ClusterError(
        Reason.REASON_UNAVAILABLE,
        f"task {quoted(record.task_id)} is still being {doing}{detail}. Try again.",
    )
