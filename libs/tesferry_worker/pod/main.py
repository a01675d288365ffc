"""The worker of a submitted task. It may be the task's first, or take over from a lost one."""

import signal
import threading
import time
from collections.abc import Callable
from copy import copy
from pathlib import Path

import structlog

from tesferry import CancelToken, Client, ClusterError, Credentials, TesferryError
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.stored_pb2 import Submission, TaskHead
from tesferry.v1.task_pb2 import State
from tesferry_kube import pods, sidecar
from tesferry_kube.api import Api
from tesferry_kube.manifests import TLS_DIRECTORY
from tesferry_kube.records import Record
from tesferry_worker import task_log
from tesferry_worker.lifecycle import Worker
from tesferry_worker.pod.executor_pods import PodRuntime
from tesferry_worker.pod.record_writer import RecordWriter

log = structlog.get_logger()

_API_PATIENCE_SECONDS = 600
_WATCH_SECONDS = 45


def run_worker(namespace: str, task_id: str, pod_name: str) -> None:
    """Take the task to its end if it has not ended, and remove its workspace if that is due."""
    structlog.contextvars.bind_contextvars(task_id=task_id)
    # Kubernetes is taking this Pod away, which is no cancel: the record must stay as it is.
    signal.signal(signal.SIGTERM, _exit)
    record = Record.require(Api(namespace, patience=_API_PATIENCE_SECONDS), task_id)
    if not record.owns(record.api.get("Pod", pod_name) or {"metadata": {}}):
        log.warning("leaving a later task of the same id alone")
        return
    submission = record.submission()
    with _client(submission) as client:
        run_task(client, record, submission, pod_name, on_replaced=_terminate)


def run_task(
    client: Client,
    record: Record,
    submission: Submission,
    pod_name: str,
    on_replaced: Callable[[], None],
) -> None:
    """`on_replaced` is called, on another thread, once the task is gone or another worker's."""
    workspace = f"{submission.config.worker.work_dir}/{record.task_id}"
    task = task_log.new_attempt(submission.task)
    writer = RecordWriter(record, pod_name, task)
    runtime = PodRuntime(writer, submission, task)
    lost_worker = writer.claim()
    if not record.has_ended:
        cancel = CancelToken()
        watch = (copy(record), pod_name, cancel, on_replaced)
        threading.Thread(target=_watch_record, args=watch, daemon=True).start()
        worker = Worker(client, task, workspace, observer=writer, checkpoints=writer, cancel=cancel)
        worker.note(*submission.plan.warnings)
        worker.restore_checkpoint()
        if lost_worker:
            pod = record.api.get("Pod", lost_worker)
            cause = (pod and pods.trouble(pod)) or "its Pod was deleted"
            worker.note(f"The worker {lost_worker} was lost ({cause}), and another took over.")
        with worker.attempt():
            worker.run_remaining_phases(submission.plan, runtime)
        _finish(worker, writer, runtime, pod_name)
    if record.head.has_workspace and not record.head.status.keeps_workspace:
        runtime.remove_executors()
        client.remove_workspace(record.task_id, workspace)
        record.update(_forget_workspace)


def _finish(worker: Worker, writer: RecordWriter, runtime: PodRuntime, pod_name: str) -> None:
    if worker.task.state == State.SYSTEM_ERROR:
        own = writer.record.api.get("Pod", pod_name)
        if own and (trouble := pods.trouble(own)):
            worker.note(f"In the worker's Pod, {trouble}.")
    if worker.keeps_workspace:
        worker.note("The workspace is kept until the task is released.")
    runtime.remove_executors()
    writer.finish(keeps_workspace=worker.keeps_workspace)
    log.info("task ended", state=State.Name(writer.record.head.status.state))


def _watch_record(
    record: Record, pod_name: str, cancel: CancelToken, on_replaced: Callable[[], None]
) -> None:
    while True:
        try:
            for _ in record.follow(_WATCH_SECONDS):
                if record.head.worker != pod_name:
                    return on_replaced()
                if record.head.status.state == State.CANCELING or record.has_ended:
                    return cancel.cancel()
        except ClusterError as error:
            if error.reason == Reason.REASON_NOT_FOUND:
                return on_replaced()
            log.warning("the task cannot be watched", cause=str(error))
            time.sleep(5)


def _terminate() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _exit(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def _forget_workspace(head: TaskHead) -> None:
    head.has_workspace = False


def _client(submission: Submission) -> Client:
    section, tls = submission.config.kubernetes, Path(TLS_DIRECTORY)
    try:
        ca, certificate, key = (
            (tls / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key")
        )
    except FileNotFoundError:
        raise TesferryError(
            Reason.REASON_INVALID_CONFIG,
            "must name a Secret that has ca.crt, tls.crt and tls.key.",
            field="Kubernetes.ClientTLSSecret",
        ) from None
    return Client(
        transfer=sidecar.SOCKET,
        verifier=section.verifier_address,
        credentials=Credentials(ca, certificate, key),
        patience=section.start_timeout.ToTimedelta().total_seconds(),
    )
