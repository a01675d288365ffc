"""From a task to the objects that run it. Only the look at existing claims needs a cluster."""

import hashlib
import json

from tesferry import limits, task_document
from tesferry.documents.findings import Findings
from tesferry.errors import InvalidError
from tesferry.v1.config_pb2 import Config, PodLayout
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import Phase, TaskStatus
from tesferry.v1.stored_pb2 import Submission, TaskHead
from tesferry.v1.task_pb2 import State, Task
from tesferry_kube import names, placement, records, sidecar
from tesferry_kube.api import Api, Object
from tesferry_kube.manifests import Manifests
from tesferry_kube.settings import require, with_defaults
from tesferry_kube.volumes import needs_one_node
from tesferry_planner.controller.checks import checked_modes
from tesferry_planner.planning.plan import plan_task


def prepare(task: Task, config: Config, api: Api | None = None) -> Submission:
    """Plan a task, and check everything that can be checked before an object exists."""
    config = with_defaults(config)
    section = config.kubernetes
    submission = Submission(
        task=_as_submitted(task), plan=plan_task(task, config, can_bind=True), config=config
    )
    require(
        JobsNamespace=section.jobs_namespace,
        **{"Storage.WorkspaceVolume": section.storage.workspace_volume},
    )
    findings = Findings(Reason.REASON_INVALID_TASK)
    _check_executors(task, findings)
    placement.check_offered(task, section, findings)
    findings.check()
    manifests = _choose_layout(submission, findings)
    bound = {bind.volume for bind in submission.plan.binds}
    modes = checked_modes(api, manifests.volumes, config, bound)
    if not manifests.is_single:
        submission.same_node = needs_one_node(manifests.volumes, modes, bound)
        submission.same_node |= manifests.cache.needs_one_node
        _check_executor_pods(submission, manifests, findings)
    submission.plan.warnings.extend(findings.warnings)
    return submission


def first_objects(submission: Submission) -> tuple[TaskHead, list[Object]]:
    """A task's head, and what else a submit creates, in order. The Job, which acts, is last."""
    task, section = submission.task, submission.config.kubernetes
    manifests, namespace = Manifests(submission), section.jobs_namespace
    chunks, secrets = records.chunked(submission, "plan", task.id, namespace)
    if not manifests.is_single:
        metadata = names.metadata("config", task.id, namespace)
        frozen = sidecar.frozen_config(submission.config, submission.plan)
        secrets.append(records.secret_manifest(metadata, sidecar.CONFIG_FILE, frozen))
    head = TaskHead(
        version=records.VERSION,
        status=TaskStatus(task_id=task.id, state=State.QUEUED, phase=Phase.PHASE_SUBMITTING),
        fingerprint=fingerprint(task),
        submission=chunks,
        has_volumes=bool(manifests.volumes.persistent_volumes),
        start_timeout=section.start_timeout,
        record_ttl=section.record_ttl,
        single_pod=manifests.is_single,
    )
    return head, [*secrets, *manifests.storage(), manifests.worker_job()]


def all_objects(task: Task, config: Config) -> list[Object]:
    """What the planner and then the worker would create, before the marks of ownership."""
    submission = prepare(task, config)
    section = submission.config.kubernetes
    section.worker_image = section.worker_image or "tesferry"  # A deployed planner has its own.
    head, objects = first_objects(submission)
    pods = map(
        Manifests(submission).executor_pod, range(0 if head.single_pod else len(task.executors))
    )
    return [
        records.head_manifest(head, section.jobs_namespace),
        *objects,
        *pods,
    ]


def fingerprint(task: Task) -> str:
    document = json.dumps(task_document(_as_submitted(task)), sort_keys=True)
    return hashlib.sha256(document.encode()).hexdigest()


def _as_submitted(task: Task) -> Task:
    submitted = Task()
    submitted.CopyFrom(task)
    for name in ("state", "logs", "creation_time"):
        submitted.ClearField(name)
    return submitted


def _check_executors(task: Task, findings: Findings) -> None:
    """A task without these can be planned and staged, but not run on a cluster."""
    if not task.executors:
        findings.refuse("executors", "is missing or empty. Give at least one.")
    for index, executor in enumerate(task.executors):
        if not executor.image:
            findings.refuse(f"executors[{index}].image", "is missing. Name a container image.")


def _choose_layout(submission: Submission, findings: Findings) -> Manifests:
    """Change the submission to the split layout if one Pod cannot express its task."""
    manifests = Manifests(submission)
    if not manifests.is_single:
        return manifests
    mounts = _mount_count(submission) * len(submission.task.executors)
    is_too_large = mounts > limits.POD_MOUNTS or _is_too_large(manifests.worker_job())
    obstacle = _too_many_mounts(mounts) if is_too_large else manifests.single_pod_obstacle()
    if not obstacle:
        return manifests
    if manifests.volumes.pod_workspace:
        raise InvalidError(
            Reason.REASON_LIMIT_EXCEEDED if is_too_large else Reason.REASON_INVALID_TASK,
            f"cannot share one Pod, because {obstacle}. Several Pods would need a claim as "
            "Kubernetes.Storage.WorkspaceVolume. Change the task, or ask the operator for that.",
            field="executors",
        )
    findings.warn("executors", f"run in Pods of their own, because {obstacle}.")
    submission.config.kubernetes.layout = PodLayout.POD_LAYOUT_SPLIT
    return Manifests(submission)


def _check_executor_pods(submission: Submission, manifests: Manifests, findings: Findings) -> None:
    mounts = _mount_count(submission)
    pods = map(manifests.executor_pod, range(len(submission.task.executors)))
    if mounts > limits.POD_MOUNTS or any(map(_is_too_large, pods)):
        message = f"an executor cannot run, because {_too_many_mounts(mounts)}."
        raise InvalidError(Reason.REASON_LIMIT_EXCEEDED, message, field="inputs")
    if submission.same_node and manifests.placement.gpu_count:
        findings.warn(
            manifests.placement.sources["gpu_count"],
            "executors must share a node with their worker, which asks for no GPU. If they stay "
            "queued, choose the GPU nodes with a profile, or use a ReadWriteMany workspace.",
        )


def _mount_count(submission: Submission) -> int:
    return len(submission.plan.mounts) + len(submission.plan.binds)


def _is_too_large(manifest: Object) -> bool:
    return len(json.dumps(manifest)) > limits.POD_BYTES


def _too_many_mounts(count: int) -> str:
    return (
        f"its Pod would need {count} mounts, and may have {limits.POD_MOUNTS} in "
        f"{limits.POD_BYTES // 1024} KiB (a directory in `volumes` is one mount for all the "
        "inputs below it)"
    )
