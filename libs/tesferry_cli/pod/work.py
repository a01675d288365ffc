"""The worker of a submitted task. It may be the task's first, or take over from a lost one."""

import signal
import threading
import time
from copy import copy
from pathlib import Path

import structlog

from tesferry import Client, ClusterError, Credentials, TesferryError
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.stored_pb2 import Checkpoint, Submission, TaskHead
from tesferry.v1.task_pb2 import State
from tesferry_cli import records
from tesferry_cli.pod.journal import Journal
from tesferry_cli.pod.runtime import PodRuntime
from tesferry_cli.signals import StopSignals
from tesferry_cli.worker import Worker
from tesferry_planner.cluster import pods, sidecar
from tesferry_planner.cluster.api import Api
from tesferry_planner.cluster.manifests import TLS_DIRECTORY
from tesferry_planner.cluster.records import Record, restore

log = structlog.get_logger()

_API_PATIENCE_SECONDS = 600
_LOOK_SECONDS = 45


def work(namespace: str, task_id: str, pod_name: str) -> None:
    """Take the task to its end if it has not ended, and remove its workspace if that is due."""
    structlog.contextvars.bind_contextvars(task_id=task_id)
    signals = StopSignals()
    # Kubernetes is taking this Pod away, which is no cancel: the record must stay as it is.
    signal.signal(signal.SIGTERM, _leave)
    record = Record.require(Api(namespace, patience=_API_PATIENCE_SECONDS), task_id)
    if not record.owns(record.api.get("Pod", pod_name) or {"metadata": {}}):
        log.warning("leaving a later task of the same id alone")
        return
    submission = record.submission()
    workspace = f"{submission.config.worker.work_dir}/{task_id}"
    task = records.new_record(submission.task)
    journal = Journal(record, pod_name, task)
    runtime = PodRuntime(journal, submission, task)
    with _client(submission) as client:
        earlier = journal.claim()
        if not record.has_ended:
            threading.Thread(target=_relay_stop, args=(copy(record), pod_name), daemon=True).start()
            worker = Worker(client, task, workspace, journal)
            checkpoint = _take_up(record, worker, runtime, submission, earlier)
            with worker.attempt(), signals.interrupting():
                _go_on(client, worker, journal, runtime, submission, checkpoint)
            _conclude(worker, journal, runtime, pod_name)
        if record.head.has_workspace and not record.head.status.keeps_workspace:
            runtime.clear()
            client.remove_workspace(task_id, workspace)
            record.update(_forget_workspace)


def _take_up(
    record: Record, worker: Worker, runtime: PodRuntime, submission: Submission, earlier: str
) -> Checkpoint:
    """Fill the worker's record with all that has happened so far."""
    task, checkpoint = worker.record, record.checkpoint()
    task.logs[-1].metadata["runtime"] = runtime.name
    records.note(task, submission.plan.warnings)
    restore(task, checkpoint)
    if earlier:
        lost = record.api.get("Pod", earlier)
        cause = (lost and pods.trouble(lost)) or "its Pod was deleted"
        records.note(task, [f"The worker {earlier} was lost ({cause}), and another took over."])
    return checkpoint


def _go_on(
    client: Client,
    worker: Worker,
    journal: Journal,
    runtime: PodRuntime,
    submission: Submission,
    checkpoint: Checkpoint,
) -> None:
    plan, proof = submission.plan, checkpoint.proof
    is_published = checkpoint.HasField("proof")
    if not (journal.record.head.executors_begun or is_published):
        # What an earlier task of this id left must not pass for this one's outputs.
        client.remove_workspace(plan.task_id, worker.workspace)
        worker.stage(plan)
    worker.execute(plan, runtime)
    worker.has_unpublished_outputs = True
    if not is_published:
        journal.save()
        runtime.clear()
        proof = worker.publish(plan)
    journal.save(proof)
    worker.verify(proof)


def _conclude(worker: Worker, journal: Journal, runtime: PodRuntime, pod_name: str) -> None:
    task = worker.record
    keeps_workspace = worker.has_unpublished_outputs and task.state != State.CANCELED
    if task.state == State.SYSTEM_ERROR:
        own = journal.record.api.get("Pod", pod_name)
        if own and (trouble := pods.trouble(own)):
            records.note(task, [f"In the worker's Pod, {trouble}."])
    if keeps_workspace:
        records.note(task, ["The workspace is kept until the task is released."])
    runtime.clear()
    journal.finish(keeps_workspace=keeps_workspace)
    log.info("task ended", state=State.Name(journal.record.head.status.state))


def _relay_stop(record: Record, pod_name: str) -> None:
    """Interrupt the work once the task is canceled, and leave once it is another's."""
    main = threading.main_thread().ident or 0
    while True:
        try:
            for _ in record.follow(_LOOK_SECONDS):
                if record.head.worker != pod_name:
                    return signal.pthread_kill(main, signal.SIGTERM)
                if record.head.status.state == State.CANCELING or record.has_ended:
                    return signal.pthread_kill(main, signal.SIGINT)
        except ClusterError as error:
            if error.reason == Reason.REASON_NOT_FOUND:
                return signal.pthread_kill(main, signal.SIGTERM)
            log.warning("the task cannot be watched", cause=str(error))
            time.sleep(5)


def _leave(number: int, frame: object) -> None:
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
