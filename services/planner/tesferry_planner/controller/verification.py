"""Takes the receipts of tasks whose Pod has ended to the verifier, and ends those tasks.

Receipts are stored and their deadlines absolute, so another planner can begin again at any time.
"""

import base64
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from copy import copy

import structlog

from tesferry import CanceledError, CancelToken, Client, ClusterError, Credentials, ServiceError
from tesferry.errors import InvalidError, quoted
from tesferry.outcomes import Verification
from tesferry.process.logs import bind_team
from tesferry.v1.config_pb2 import KubernetesConfig
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import TaskTrace
from tesferry.v1.stored_pb2 import Checkpoint, TaskHead
from tesferry.v1.task_pb2 import State, Task
from tesferry.v1.verifier_pb2 import VerifyResponse, Waiting
from tesferry_kube import records
from tesferry_kube.api import Api, tolerating
from tesferry_kube.records import Record
from tesferry_planner import metrics
from tesferry_worker import task_log
from tesferry_worker.checkpoints import checkpoint_of, restore
from tesferry_worker.lifecycle import Worker
from tesferry_worker.observer import LogObserver

log = structlog.get_logger()

# Below one verifier's default --max-calls. More tasks than this wait their turn.
_WAITS_FOR_EXPORTS = 400
# Tasks with nothing to wait for have threads of their own, and never queue behind an export.
_QUICK_VERDICTS = 16
_SECONDS_BETWEEN_LISTS = 10
_SECONDS_BETWEEN_TRIES = 2


class Verifications:
    """`wake` gets the name of a record that was set aside, when there is room to verify it."""

    def __init__(self, section: KubernetesConfig, wake: Callable[[str], None]) -> None:
        self._section = section
        self._wake = wake
        self._lock = threading.Lock()
        self._running: dict[str, CancelToken] = {}
        self._closed = CancelToken()
        self._credentials: Credentials | None = None
        self._threads = ThreadPoolExecutor(_QUICK_VERDICTS + _WAITS_FOR_EXPORTS, "verify")
        self._awaiting_exports: set[str] = set()
        self._set_aside: dict[str, None] = {}

    def ensure(self, record: Record) -> None:
        """See that a task is being verified, or stops being so if it is canceling."""
        is_canceling = record.head.status.state == State.CANCELING
        with self._lock:
            if self._closed.is_canceled or (record.name in self._set_aside and not is_canceling):
                return
            if not (cancel := self._running.get(record.name)):
                cancel = self._running[record.name] = CancelToken()
                self._threads.submit(self._run, copy(record), cancel)
        if is_canceling:
            cancel.cancel()

    def stop(self, name: str) -> None:
        with self._lock:
            self._set_aside.pop(name, None)
            if cancel := self._running.get(name):
                cancel.cancel()

    def close(self) -> None:
        """Stop waiting, and leave the records as they are."""
        with self._lock:
            self._closed.cancel()
            for cancel in self._running.values():
                cancel.cancel()
        self._threads.shutdown(cancel_futures=True)

    def _run(self, record: Record, cancel: CancelToken) -> None:
        structlog.contextvars.bind_contextvars(task_id=record.task_id)
        bind_team(record.api.team)
        try:
            with suppress(CanceledError):  # The controller has closed.
                self._verify(record, cancel)
        except Exception as error:  # The task is still handed over, and so is tried again.
            metrics.count_failure("a task was not verified", error)
        finally:
            with self._lock:
                del self._running[record.name]
                self._awaiting_exports.discard(record.name)
                if self._set_aside and len(self._awaiting_exports) < _WAITS_FOR_EXPORTS:
                    self._wake(following := next(iter(self._set_aside)))
                    del self._set_aside[following]

    def _verify(self, record: Record, cancel: CancelToken) -> None:
        try:
            task, checkpoint = task_log.new_attempt(record.submission().task), record.checkpoint()
        except ClusterError as error:
            if error.reason != Reason.REASON_NOT_FOUND:
                raise
            _end_without_receipts(record, str(error))
            return
        if record.has_ended or not (cancel.is_canceled or self._has_room(record, checkpoint)):
            return
        restore(task, checkpoint)
        progress, is_verified = _Progress(record), False
        with Client() as unconnected:
            ending = Worker(unconnected, task, "", trace=checkpoint.trace)
            with ending.attempt():
                self._await_verdict(record.api, task, checkpoint, progress, cancel)
                is_verified = True
        if self._closed.is_canceled:
            return
        head = record.head
        keeps_workspace = head.has_workspace and head.hand_over.needs_workspace and not is_verified
        if keeps_workspace and task.state != State.CANCELED:
            ending.note("The workspace is kept until the task is released.")
        _finish(record, task, checkpoint.trace, keeps_workspace, self._closed)

    def _has_room(self, record: Record, checkpoint: Checkpoint) -> bool:
        if not any(receipt.HasField("export") for receipt in checkpoint.proof.receipts):
            return True
        with self._lock:
            if has_room := len(self._awaiting_exports) < _WAITS_FOR_EXPORTS:
                self._awaiting_exports.add(record.name)
            else:
                self._set_aside[record.name] = None
        return has_room

    def _await_verdict(
        self, api: Api, task: Task, done: Checkpoint, progress: "_Progress", cancel: CancelToken
    ) -> None:
        """No compute is held meanwhile, so an outage of any length is waited out."""
        if done.proof.summary.team != api.team:  # The verifier holds receipts to their summary's.
            raise InvalidError(Reason.REASON_NOT_ALLOWED, "the receipts are of another team.")
        so_far = Verification()
        while True:
            try:
                with self._client(api) as client:
                    worker = Worker(
                        client, task, "", trace=done.trace, observer=progress, cancel=cancel
                    )
                    worker.verify(done.proof, so_far)
                return
            except (ServiceError, ClusterError) as error:
                self._credentials = None  # They may have been renewed.
                if error.reason != Reason.REASON_UNAVAILABLE:
                    raise
                progress.show(f"waiting for the verifier at {self._section.verifier_address}")
                log.warning("the verifier cannot be reached", cause=str(error))
                cancel.sleep(_SECONDS_BETWEEN_TRIES)

    def _client(self, api: Api) -> Client:
        address = self._section.verifier_address
        credentials = self._credentials
        if not (credentials or address.startswith("unix:")):
            credentials = self._credentials = _credentials(api, self._section.client_tls_secret)
        return Client(verifier=address, credentials=credentials, patience=_SECONDS_BETWEEN_TRIES)


class _Progress(LogObserver):
    """Shows in the record which files the bucket still lacks."""

    def __init__(self, record: Record) -> None:
        super().__init__()
        self._record = record
        self._next_list = 0.0

    def verified(self, count: int, response: VerifyResponse) -> None:
        super().verified(count, response)
        if response.waiting.count and time.monotonic() >= self._next_list:
            self._next_list = time.monotonic() + _SECONDS_BETWEEN_LISTS
            self.show("", response.waiting)

    def show(self, detail: str, waiting: Waiting | None = None) -> None:
        def describe(head: TaskHead) -> None:
            if not head.status.HasField("end_time"):
                head.status.detail = detail
                head.status.waiting.CopyFrom(waiting or head.status.waiting)

        with suppress(ClusterError):
            self._record.update(describe)


def _finish(
    record: Record, task: Task, trace: TaskTrace, keeps_workspace: bool, closed: CancelToken
) -> None:
    """The first verdict stands, if two planners have one."""
    earlier = copy(record.head.checkpoint)
    if task.state == State.CANCELED:  # This copy of the record is older than the cancel.
        with tolerating(Reason.REASON_NOT_FOUND):
            record.refresh()
    chunks = record.store(checkpoint_of(task, trace), closed)

    def end(head: TaskHead) -> None:
        is_stopped_in_error = task.state == State.CANCELED and head.status.state != State.CANCELING
        is_open = head.checkpoint == earlier and not head.status.HasField("end_time")
        if is_open and not is_stopped_in_error:
            records.set_checkpoint(head, chunks, trace)
            head.status.keeps_workspace = keeps_workspace
            records.end(head, task.state, task_log.cause_of_failure(task, trace))

    record.update(end)
    if record.head.checkpoint == chunks:
        log.info("task ended", state=State.Name(record.head.status.state))
        record.discard(earlier)
    else:
        record.discard(chunks)


def _end_without_receipts(record: Record, cause: str) -> None:
    def end(head: TaskHead) -> None:
        if not head.status.HasField("end_time"):
            head.cause = f"its outputs could not be verified: {cause}"
            head.status.keeps_workspace = head.has_workspace and head.hand_over.needs_workspace
            records.end(head, State.SYSTEM_ERROR)

    record.update(end)


def _credentials(api: Api, secret: str) -> Credentials:
    """`secret` is NAME in the task's namespace, or NAMESPACE/NAME."""
    namespace, _, name = secret.rpartition("/")
    with closing(Api(namespace or api.namespace)) as holder:
        data = (holder.get("Secret", name) or {}).get("data", {})
    try:
        ca, certificate, key = (base64.b64decode(data[k]) for k in ("ca.crt", "tls.crt", "tls.key"))
    except KeyError:
        raise InvalidError(
            Reason.REASON_INVALID_CONFIG,
            f"{quoted(secret)} must be a Secret that has ca.crt, tls.crt and tls.key.",
            field="Kubernetes.ClientTLSSecret",
        ) from None
    return Credentials(ca, certificate, key)
