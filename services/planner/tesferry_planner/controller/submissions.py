"""From a task to the objects that run it. Only the look at existing claims needs a cluster."""

import hashlib
import json

from tesferry import limits, task_document
from tesferry.documents.findings import Findings
from tesferry.errors import InvalidError
from tesferry.v1.config_pb2 import Config
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import Phase, TaskStatus
from tesferry.v1.stored_pb2 import Submission, TaskHead
from tesferry.v1.task_pb2 import State, Task
from tesferry_kube import names, records, sidecar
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
    _check_executors(task)
    manifests = Manifests(submission)
    bound = {bind.volume for bind in submission.plan.binds}
    modes = checked_modes(api, manifests.volumes, config, bound)
    submission.same_node = needs_one_node(manifests.volumes, modes, bound)
    _check_pod_size(submission, manifests)
    return submission


def first_objects(submission: Submission) -> tuple[TaskHead, list[Object]]:
    """A task's head, and what else a submit creates, in order. The Job, which acts, is last."""
    task, section = submission.task, submission.config.kubernetes
    manifests, namespace = Manifests(submission), section.jobs_namespace
    chunks, secrets = records.chunked(submission, "plan", task.id, namespace)
    frozen = records.secret_manifest(
        names.metadata("config", task.id, namespace),
        sidecar.CONFIG_FILE,
        sidecar.frozen_config(submission.config, submission.plan),
    )
    head = TaskHead(
        version=records.VERSION,
        status=TaskStatus(task_id=task.id, state=State.QUEUED, phase=Phase.PHASE_SUBMITTING),
        fingerprint=fingerprint(task),
        submission=chunks,
        has_volumes=bool(manifests.volumes.persistent_volumes),
        start_timeout=section.start_timeout,
        record_ttl=section.record_ttl,
    )
    return head, [*secrets, frozen, *manifests.storage(), manifests.worker_job()]


def all_objects(task: Task, config: Config) -> list[Object]:
    """What the planner and then the worker would create, before the marks of ownership."""
    submission = prepare(task, config)
    section = submission.config.kubernetes
    section.worker_image = section.worker_image or "tesferry"  # A deployed planner has its own.
    head, objects = first_objects(submission)
    pods = map(Manifests(submission).executor_pod, range(len(task.executors)))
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


def _check_executors(task: Task) -> None:
    """A task without these can be planned and staged, but not run on a cluster."""
    findings = Findings(Reason.REASON_INVALID_TASK)
    if not task.executors:
        findings.refuse("executors", "is missing or empty. Give at least one.")
    for index, executor in enumerate(task.executors):
        if not executor.image:
            findings.refuse(f"executors[{index}].image", "is missing. Name a container image.")
    findings.check()


def _check_pod_size(submission: Submission, manifests: Manifests) -> None:
    count = len(submission.plan.mounts) + len(submission.plan.binds)
    pods = map(manifests.executor_pod, range(len(submission.task.executors)))
    if count > limits.POD_MOUNTS or any(len(json.dumps(pod)) > limits.POD_BYTES for pod in pods):
        raise InvalidError(
            Reason.REASON_LIMIT_EXCEEDED,
            f"an executor would need {count} mounts, and its Pod may have "
            f"{limits.POD_MOUNTS} in {limits.POD_BYTES // 1024} KiB. List the inputs' "
            "directories in `volumes`, which gives one mount for each.",
            field="inputs",
        )
