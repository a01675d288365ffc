"""What no worker can do for its own task: noticing that it is stuck or gone, and tidying up.

Every step may be repeated, by any number of planners at once.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import structlog

from tesferry.errors import ClusterError, TesferryError
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import Phase
from tesferry.v1.stored_pb2 import TaskHead
from tesferry.v1.task_pb2 import State
from tesferry_kube import names, pods, records
from tesferry_kube.api import Api, Object
from tesferry_kube.manifests import Manifests
from tesferry_kube.records import Record
from tesferry_planner import metrics

log = structlog.get_logger()

# A submit that is not done by then is taken to have crashed. Its caller is still repeating it.
_SUBMIT_PATIENCE = timedelta(seconds=45)


def sweep(api: Api, *, with_volumes: bool, is_stopping: Callable[[], bool]) -> None:
    """Advance every task that needs it, and delete the volumes of tasks that are gone."""
    working = {
        pod["metadata"]["labels"].get(names.OWNER)
        for pod in api.all("Pod", {names.ROLE: "worker"})
        if pods.is_working(pod)
    }
    for record in Record.each(api, api.all("ConfigMap", records.HEADS)):
        if is_stopping():
            return
        if record.has_ended or record.owned[names.OWNER] not in working:
            with structlog.contextvars.bound_contextvars(task_id=record.task_id):
                try:
                    advance(record)
                except Exception as error:  # One damaged task must not stop the sweep of the rest.
                    metrics.SWEEP_FAILURES.inc()
                    cause = str(error) if isinstance(error, TesferryError) else type(error).__name__
                    log.warning("a task was not swept", cause=cause)
    if with_volumes:
        _delete_orphaned_volumes(api)


def advance(record: Record) -> bool:
    """Take the next step that is due. Returns whether the task is now gone."""
    status, now = record.head.status, datetime.now(UTC)
    if status.phase == Phase.PHASE_SUBMITTING:
        if now - status.create_time.ToDatetime(UTC) > _SUBMIT_PATIENCE:
            record.update(abandon)
    elif not record.has_ended:
        supervise(record)
    elif now > status.expire_time.ToDatetime(UTC):
        record.update(release)
    return record.has_ended and _tidy(record)


def abandon(head: TaskHead) -> None:
    """Undo a submit, unless it has gone through."""
    if head.status.phase == Phase.PHASE_SUBMITTING:
        records.end(head, State.SYSTEM_ERROR)
        release(head)


def release(head: TaskHead) -> None:
    head.status.phase = Phase.PHASE_RELEASING
    head.status.keeps_workspace = head.tidy = False


def supervise(record: Record) -> None:
    """End a task whose worker cannot, and until then say why it waits."""
    if record.has_ended or record.head.status.phase == Phase.PHASE_SUBMITTING:
        return
    workers = list(record.api.all("Pod", record.owned | {names.ROLE: "worker"}))
    if any(map(pods.is_working, workers)):
        return
    is_canceling = record.head.status.state == State.CANCELING
    cause = "" if is_canceling else _failure(record, record.get_owned("Job", "worker"), workers)
    troubles = [trouble for pod in workers if pods.is_live(pod) and (trouble := pods.trouble(pod))]

    def conclude(head: TaskHead) -> None:
        if head.status.HasField("end_time"):
            return
        if cause or is_canceling:
            head.cause = cause and f"the task's worker {cause}."
            head.status.keeps_workspace = head.status.phase >= Phase.PHASE_PUBLISHING
            records.end(head, State.SYSTEM_ERROR)
        elif troubles:
            head.status.detail = f"the worker waits: {troubles[0]}"

    record.update(conclude)
    if cause and record.head.cause:
        metrics.TASKS.labels("lost").inc()
        log.warning("ended a task without a worker", cause=cause)


def _delete_orphaned_volumes(api: Api) -> None:
    """Kubernetes collects a deleted head's other objects, but a volume cannot name it as owner."""
    for volume in api.all("PersistentVolume", {names.NAMESPACE: api.namespace}):
        labels = volume["metadata"]["labels"]
        if names.OWNER in labels:
            head = api.get("ConfigMap", f"task-{labels.get(names.TASK)}")
            if not head or head["metadata"]["uid"] != labels[names.OWNER]:
                api.delete("PersistentVolume", volume["metadata"])


def _failure(record: Record, job: Object | None, its_pods: list[Object]) -> str:
    """Why the Job will never have a working Pod, or "" while it may."""
    if job is None or "deletionTimestamp" in job["metadata"]:
        return "was lost: its Job was deleted"
    timeout = record.head.start_timeout.ToTimedelta()
    its_pods = sorted(its_pods, key=lambda pod: pod["metadata"]["creationTimestamp"])
    if any(
        condition["type"] in ("Failed", "Complete") and condition["status"] == "True"
        for condition in job["status"].get("conditions", [])
    ):
        last = pods.trouble(its_pods[-1]) if its_pods else ""
        return f"was lost too often. The last time: {last or 'its Pod was deleted'}"
    if live := list(filter(pods.is_live, its_pods)):
        is_overdue = not pods.is_working(live[-1]) and pods.is_overdue(live[-1], timeout)
        return f"could not start: {pods.explain(record.api, live[-1])}" if is_overdue else ""
    # No Pod at all: either the Job is pausing between two, or something refuses to admit one.
    if pods.age(job["metadata"]["creationTimestamp"]) > timeout:
        refusals = {"involvedObject.uid": job["metadata"]["uid"], "reason": "FailedCreate"}
        if any(record.api.all("Event", {}, refusals)):
            return f"could not start: {pods.explain(record.api, job)}"
    return ""


def _tidy(record: Record) -> bool:
    """Remove what an ended task owns. Its record goes last, so a crash loses track of nothing."""
    head, api = record.head, record.api
    is_workspace_due = head.has_workspace and not head.status.keeps_workspace
    if head.tidy or (is_workspace_due and _is_cleaning(record)):
        return False
    api.delete_all("Job", record.owned)
    api.delete_all("Pod", record.owned)
    if not head.status.keeps_workspace:
        api.delete_all("PersistentVolumeClaim", record.owned)
        if head.has_volumes:
            api.delete_all("PersistentVolume", record.owned)
    if head.status.phase == Phase.PHASE_RELEASING:
        record.delete()
        metrics.TASKS.labels("released").inc()
        log.info("released")
        return True

    def finish(latest: TaskHead) -> None:
        latest.tidy = latest.status.phase != Phase.PHASE_RELEASING

    record.update(finish)
    return False


def _is_cleaning(record: Record) -> bool:
    """See that some Pod is removing the workspace. Returns False if there is none to remove."""
    api = record.api
    found = [pod for pod in api.all("Pod", record.owned) if not pods.is_abandoned(pod)]
    if any(_role(pod) != "executor" and pods.is_working(pod) for pod in found):
        return True
    record.refresh()
    if not record.head.has_workspace:
        return False
    api.delete_all("Job", record.owned | {names.ROLE: "worker"})
    if writers := set(map(_role, found)) - {"cleaner"}:
        for role in writers:
            api.delete_all("Pod", record.owned | {names.ROLE: role})
        return True
    return _keep_cleaner(record, found)


def _keep_cleaner(record: Record, its_pods: list[Object]) -> bool:
    """Start or restart the cleaner Job. Returns False if no cleaner is needed."""
    api, job = record.api, record.get_owned("Job", "cleaner")
    cause = _failure(record, job, its_pods) if job else ""
    if job and not cause:
        return True
    try:
        manifests = Manifests(record.submission())
    except ClusterError as error:
        if error.reason != Reason.REASON_NOT_FOUND:
            raise
        log.warning("leaving a workspace whose plan was deleted")
        return False
    claim = manifests.volumes.claims[manifests.volumes.workspace]
    workspace = api.get("PersistentVolumeClaim", claim.name)
    if not workspace or "deletionTimestamp" in workspace["metadata"]:
        return False
    if not cause:
        record.own(manifests.cleaner_job())
    elif claim.manifest:
        log.warning("deleting a task's own claim with its workspace in it", cause=cause)
        return False
    else:
        _start_again(record, cause)
    return True


def _role(pod: Object) -> str:
    return str(pod["metadata"]["labels"][names.ROLE])


def _start_again(record: Record, cause: str) -> None:
    def report(head: TaskHead) -> None:
        head.status.detail = f"the Pod that removes the workspace {cause}"

    log.warning("a workspace was not removed", cause=cause)
    record.update(report)
    record.api.delete_all("Job", record.owned)
