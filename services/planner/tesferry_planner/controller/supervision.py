"""What no worker can do for its own task: saying why it waits, and noticing that it is gone."""

from datetime import UTC, datetime, timedelta

import structlog

from tesferry.v1.planner_pb2 import Interruption, Phase
from tesferry.v1.stored_pb2 import LostWorker, TaskHead
from tesferry.v1.task_pb2 import State
from tesferry_kube import names, pods, records
from tesferry_kube.api import Object
from tesferry_kube.records import Record
from tesferry_planner import metrics
from tesferry_planner.controller.diagnosis import Diagnosis, diagnose
from tesferry_planner.controller.views import LiveView, with_role

log = structlog.get_logger()

# A workspace may be tied to a lost node, so a replacement that finds no other does not queue.
_REPLACEMENT_PATIENCE = timedelta(minutes=2)
_LINGERING_PATIENCE = timedelta(minutes=1)


def supervise(record: Record, view: LiveView, clock: pods.StartClock) -> Diagnosis | None:
    """For a task that has a Job. Returns None while its worker is at work."""
    found = view.pods(record)
    workers = with_role(found, "worker")
    if any(map(pods.is_working, workers)):
        record.update(_forget_waits)
        return None
    note_lost_worker(record, workers)
    if record.head.status.state == State.CANCELING:
        diagnosis = Diagnosis(failure="was canceled")
    else:
        diagnosis = diagnose(record, view, "worker", workers, clock)
        diagnosis = _after_loss(record, view, found, diagnosis)
    if diagnosis.failure and not view.is_live:
        return supervise(record, LiveView(), clock)
    conclude(record, diagnosis)
    if any(map(_is_lingering, workers)):
        record.api.delete_all("Pod", record.owned | {names.ROLE: "worker"})
    return diagnosis


def conclude(record: Record, diagnosis: Diagnosis) -> None:
    """Write a diagnosis to the record, unless the task has moved on since it was made."""
    diagnosed, had_ended = _progress(record.head), record.has_ended

    def write(head: TaskHead) -> None:
        status = head.status
        if (
            _progress(head) != diagnosed
            or status.HasField("end_time")
            or head.HasField("hand_over")
        ):
            return
        if not diagnosis.failure:
            head.waits_for_quota = diagnosis.lacks_quota
            if diagnosis.reason or status.phase == Phase.PHASE_QUEUED:
                status.detail = diagnosis.reason and waiting_detail(diagnosis.reason)
            return
        if status.state != State.CANCELING:
            head.cause = f"the task's worker {diagnosis.failure}."
        status.interruption = head.lost_worker.interruption
        status.keeps_workspace = head.has_workspace and status.phase >= Phase.PHASE_PUBLISHING
        records.end(head, State.SYSTEM_ERROR)

    record.update(write)
    if diagnosis.failure and record.head.cause and not had_ended:
        metrics.TASKS.labels("lost").inc()
        log.warning("ended a task without a worker", cause=diagnosis.failure)


def waiting_detail(reason: str) -> str:
    return f"the worker waits: {reason}"


def note_lost_worker(record: Record, workers: list[Object]) -> None:
    """Keep why the cluster took the latest worker Pod, for when that Pod is gone."""
    stopped = [pod for pod in workers if record.owns(pod) and not pods.is_live(pod)]
    if not stopped or not (kind := pods.interruption(stopped[-1])):
        return
    lost = LostWorker(
        pod=stopped[-1]["metadata"]["name"], cause=pods.disruption(stopped[-1]), interruption=kind
    )
    lost.time.GetCurrentTime()

    def note(head: TaskHead) -> None:
        if head.lost_worker.pod != lost.pod and not head.status.HasField("end_time"):
            head.lost_worker.CopyFrom(lost)

    record.update(note)


def _after_loss(
    record: Record, view: LiveView, found: list[Object], diagnosis: Diagnosis
) -> Diagnosis:
    """End a task at once where a replacement for its worker could do nothing, or cannot come."""
    head, lost = record.head, record.head.lost_worker
    worker = next((pod for pod in found if pod["metadata"]["name"] == head.worker), None)
    is_executing = head.status.phase == Phase.PHASE_EXECUTING
    if head.single_pod and head.worker and not (worker and pods.is_live(worker)):
        was_taken_away = not worker or pods.disruption(worker)
        if head.executors_begun and (not head.has_workspace or (is_executing and was_taken_away)):
            if (
                not lost.cause
                and (job := view.job(record, "worker"))
                and job["spec"].get("suspend")
            ):
                _note_suspension(record)
            cause = record.head.lost_worker.cause or (worker and pods.trouble(worker))
            return Diagnosis(failure=f"was lost: {cause or 'its Pod was deleted'}")
    if head.single_pod and (stuck := next(filter(_is_stuck, with_role(found, "worker")), None)):
        return Diagnosis(failure=f"was lost: {pods.trouble(stuck)}. Its node has not stopped it")
    if lost.cause and diagnosis.failure:
        return Diagnosis(failure=f"was lost: {lost.cause}. Then it {diagnosis.failure}")
    if lost.interruption == Interruption.INTERRUPTION_NODE_LOST:
        patience = min(head.start_timeout.ToTimedelta(), _REPLACEMENT_PATIENCE)
        is_late = datetime.now(UTC) - lost.time.ToDatetime(UTC) > patience
        is_starting = any(
            pods.is_live(pod) and not pods.is_queued(pod) for pod in with_role(found, "worker")
        )
        lost_executor = is_executing and any(map(pods.interruption, with_role(found, "executor")))
        if lost_executor or (is_late and not is_starting):
            return Diagnosis(failure=f"was lost: {lost.cause}")
    return diagnosis


def _note_suspension(record: Record) -> None:
    """Kueue preempts by suspending the Job, whose controller then plainly deletes the Pod."""
    lost = LostWorker(
        pod=record.head.worker,
        cause="its Job was suspended",
        interruption=Interruption.INTERRUPTION_PREEMPTED,
    )
    record.update(lambda head: head.lost_worker.CopyFrom(lost))


def _is_stuck(pod: Object) -> bool:
    """A Job with a failure policy replaces no Pod before its node has said that it ended."""
    return pods.is_abandoned(pod) and not pods.is_finished(pod)


def _is_lingering(pod: Object) -> bool:
    """Whether other containers keep the Pod of a crashed worker from failing and being replaced."""
    ended = [state.get("terminated", {}) for state in pods.worker_states(pod)]
    return pods.is_live(pod) and any(
        each.get("exitCode") and pods.age(each["finishedAt"]) > _LINGERING_PATIENCE
        for each in ended
        if each.get("finishedAt")
    )


def _forget_waits(head: TaskHead) -> None:
    head.waits_for_quota = False
    if head.lost_worker.pod != head.worker:
        head.ClearField("lost_worker")


def _progress(head: TaskHead) -> object:
    return head.worker, head.status.phase, head.status.state, head.needs_job
