"""Removing what an ended task owns. Every step may be repeated, by any number of planners."""

from enum import Enum, auto

import structlog

from tesferry.errors import ClusterError, InvalidError
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import Phase
from tesferry.v1.stored_pb2 import TaskHead
from tesferry.v1.task_pb2 import State
from tesferry_kube import names, pods, records
from tesferry_kube.api import Api, Object, QuotaError
from tesferry_kube.cache import Cache
from tesferry_kube.manifests import Manifests
from tesferry_kube.records import Record
from tesferry_planner import metrics
from tesferry_planner.controller.diagnosis import Diagnosis, diagnose
from tesferry_planner.controller.views import LiveView, with_role

log = structlog.get_logger()


class Cleanup(Enum):
    DONE = auto()
    UNDER_WAY = auto()
    # A quota refuses the Pod that is to remove the workspace.
    POD_REFUSED = auto()


def abandon(head: TaskHead) -> None:
    """Undo a submit, unless it has gone through."""
    if head.status.phase == Phase.PHASE_SUBMITTING:
        records.end(head, State.SYSTEM_ERROR)
        release(head)


def release(head: TaskHead) -> None:
    if head.status.HasField("end_time"):
        head.status.phase = Phase.PHASE_RELEASING
        head.status.keeps_workspace = head.tidy = False


def tidy(record: Record, view: LiveView) -> Cleanup:
    """A released task's record goes last, so a crash loses track of nothing."""
    if record.head.tidy:
        return Cleanup.DONE
    if _is_workspace_due(record) and (progress := _remove_workspace(record, view)) != Cleanup.DONE:
        return progress
    head, api = record.head, record.api
    api.delete_all("Job", record.owned)
    if not head.single_pod:  # Executors' Pods are no Job's.
        api.delete_all("Pod", record.owned)
    if not head.status.keeps_workspace:
        api.delete_all("PersistentVolumeClaim", record.owned)
        if head.has_volumes:
            api.delete_all("PersistentVolume", record.owned)
    if head.status.phase == Phase.PHASE_RELEASING:
        record.delete()
        metrics.TASKS.labels("released").inc()
        log.info("released")
        return Cleanup.DONE

    def finish(latest: TaskHead) -> None:
        latest.tidy = latest.status.phase == Phase.PHASE_ENDED

    record.update(finish)
    return Cleanup.DONE if record.head.tidy else Cleanup.UNDER_WAY


def delete_finished_worker(record: Record, view: LiveView) -> None:
    """For a task that awaits its bucket. Even a finished Pod holds its ephemeral volume."""
    workers = with_role(view.pods(record), "worker")
    if workers and all(map(_is_done, workers)):
        record.api.delete_all("Job", record.owned | {names.ROLE: "worker"})


def delete_orphaned_volumes(api: Api, heads: Cache[Record]) -> None:
    """Kubernetes collects a deleted head's other objects, but a volume cannot name it as owner."""
    for volume in api.all("PersistentVolume", {names.NAMESPACE: api.namespace, names.OWNER: ""}):
        labels = volume["metadata"]["labels"]
        name = f"task-{labels.get(names.TASK)}"
        if not ((known := heads.get(name)) and known.owns(volume)):
            head = api.get("ConfigMap", name)
            if not head or head["metadata"]["uid"] != labels[names.OWNER]:
                api.delete("PersistentVolume", volume["metadata"])


def _is_done(worker: Object) -> bool:
    """A container that a webhook added may keep the Pod running, with all that it has requested."""
    ended = ["terminated" in state for state in pods.worker_states(worker)]
    return not pods.is_live(worker) or (bool(ended) and all(ended))


def _is_workspace_due(record: Record) -> bool:
    return record.head.has_workspace and not record.head.status.keeps_workspace


def _remove_workspace(record: Record, view: LiveView) -> Cleanup:
    """See that some Pod is removing the workspace, unless there is none to remove."""
    api = record.api
    found = [pod for pod in view.pods(record) if not pods.is_abandoned(pod)]
    cleaners = with_role(found, "cleaner")
    if any(map(pods.is_working, with_role(found, "worker") + cleaners)):
        return Cleanup.UNDER_WAY
    if job := view.job(record, "cleaner"):
        clock = pods.StartClock(TaskHead(start_timeout=record.head.start_timeout))
        diagnosis = diagnose(record, view, "cleaner", cleaners, clock)
        if not diagnosis.failure:
            return Cleanup.POD_REFUSED if diagnosis.lacks_quota else Cleanup.UNDER_WAY
    record.refresh()
    if not (record.has_ended and _is_workspace_due(record)):
        return Cleanup.DONE if record.has_ended else Cleanup.UNDER_WAY
    if job:
        return _replace_cleaner(record, diagnosis)
    if not view.is_live:
        return _remove_workspace(record, LiveView())
    api.delete_all("Job", record.owned | {names.ROLE: "worker"})
    if writers := [role for role in ("worker", "executor") if with_role(found, role)]:
        for role in writers:
            api.delete_all("Pod", record.owned | {names.ROLE: role})
        return Cleanup.UNDER_WAY
    return _start_cleaner(record)


def _start_cleaner(record: Record) -> Cleanup:
    if not (manifests := _manifests_with_workspace(record)):
        return Cleanup.DONE
    try:
        record.own(manifests.cleaner_job())
    except QuotaError as error:
        _report(record, f"waits: {error}")
    return Cleanup.UNDER_WAY


def _replace_cleaner(record: Record, diagnosis: Diagnosis) -> Cleanup:
    if not (manifests := _manifests_with_workspace(record)):
        return Cleanup.DONE
    if manifests.volumes.claims[manifests.volumes.workspace].manifest:
        log.warning("deleting a task's own claim with its workspace in it", cause=diagnosis.failure)
        return Cleanup.DONE
    log.warning("a workspace was not removed", cause=diagnosis.failure)
    _report(record, diagnosis.failure)
    record.api.delete_all("Job", record.owned)
    return Cleanup.UNDER_WAY


def _manifests_with_workspace(record: Record) -> Manifests | None:
    """None if the workspace's claim, or the plan or team's config that names it, is gone."""
    try:
        manifests = Manifests(record.submission())
    except InvalidError as error:
        log.warning("leaving a workspace that its team's config no longer fits", cause=str(error))
        return None
    except ClusterError as error:
        if error.reason != Reason.REASON_NOT_FOUND:
            raise
        log.warning("leaving a workspace whose plan was deleted")
        return None
    claim = manifests.volumes.claims.get(manifests.volumes.workspace)
    found: Object | None = record.api.get("PersistentVolumeClaim", claim.name) if claim else None
    return manifests if found and "deletionTimestamp" not in found["metadata"] else None


def _report(record: Record, trouble: str) -> None:
    def write(head: TaskHead) -> None:
        head.status.detail = f"the Pod that removes the workspace {trouble}"

    record.update(write)
