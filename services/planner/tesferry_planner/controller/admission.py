"""A submit: the task's record first, and then its claims and Job if quotas have room."""

from contextlib import suppress

import structlog

from tesferry.errors import ClusterError, TesferryError, quoted
from tesferry.process.cancellation import CancelToken
from tesferry.v1.config_pb2 import Config, KubernetesConfig, PodLayout
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import Phase, TaskStatus
from tesferry.v1.stored_pb2 import Queueing, TaskHead
from tesferry.v1.task_pb2 import Task
from tesferry_kube import records
from tesferry_kube.api import Api, Object, QuotaError, tolerating
from tesferry_kube.records import Record
from tesferry_kube.settings import require
from tesferry_planner import metrics
from tesferry_planner.controller import cleanup, submissions
from tesferry_planner.controller.feed import Feed
from tesferry_planner.controller.lines import demand_of
from tesferry_planner.controller.reconcile import abandon_if_crashed
from tesferry_planner.controller.supervision import waiting_detail
from tesferry_planner.controller.views import LiveView

log = structlog.get_logger()


def submit(
    api: Api, task: Task, config: Config, feed: Feed | None, cancel: CancelToken
) -> TaskStatus:
    """With a `feed`, a task lines up behind those like it that already wait for quota."""
    if earlier := Record.find(api, task.id):
        return _repeated(earlier, task)
    submission = submissions.prepare(task, config, api)
    require(WorkerImage=config.kubernetes.worker_image)
    head, objects = submissions.first_objects(submission)
    secrets = [each for each in objects if each["kind"] == "Secret"]
    later = [each for each in objects if each["kind"] != "Secret"]
    head.status.team = api.team
    head.status.create_time.GetCurrentTime()
    head.demand = demand_of(later)
    if not _start_timeout_covers_queueing(config.kubernetes):
        head.queueing.CopyFrom(Queueing(timeout=config.kubernetes.queue_timeout))
    manifest = records.head_manifest(head, api.namespace)
    try:
        if not (created := api.create(manifest)):
            if earlier := Record.find(api, task.id):
                return _repeated(earlier, task)
            name = manifest["metadata"]["name"]
            raise records.name_taken("ConfigMap", name, api.get("ConfigMap", name))
        record = Record(api, created)
        _fill(record, secrets, later, feed.quota_wait(head.demand) if feed else "", cancel)
    except QuotaError as error:
        raise ClusterError(
            Reason.REASON_NO_SPACE,
            f"there is no room for the task's record: {error}. Submit it again once other tasks "
            "are released, or raise that quota.",
            retryable=True,
        ) from None
    metrics.TASKS.labels("submitted").inc()
    log.info("submitted", objects=len(objects) + 1)
    return _accepted(record)


def busy(record: Record) -> ClusterError:
    status = record.head.status
    doing = "submitted" if status.phase == Phase.PHASE_SUBMITTING else "released"
    detail = f": {status.detail}" if status.detail else ""
    return ClusterError(
        Reason.REASON_UNAVAILABLE,
        f"task {quoted(record.task_id)} is still being {doing}{detail}. Try again.",
    )


def _start_timeout_covers_queueing(section: KubernetesConfig) -> bool:
    """As it did before there was a QueueTimeout, for a config that was written then."""
    is_split = section.layout != PodLayout.POD_LAYOUT_SINGLE
    is_set = bool(section.start_timeout.ToNanoseconds())
    return is_split and is_set and not section.HasField("queue_timeout")


def _fill(
    record: Record, secrets: list[Object], later: list[Object], wait: str, cancel: CancelToken
) -> None:
    """Create the task's objects, or undo the submit. With a `wait`, only its Secrets."""

    def queue(head: TaskHead) -> None:
        if head.status.phase == Phase.PHASE_SUBMITTING:
            head.status.phase, head.status.detail = Phase.PHASE_QUEUED, wait
            head.needs_job = head.waits_for_quota = bool(wait)

    try:
        cancel.check()  # A caller that left before the record existed could not have canceled it.
        for each in secrets:
            record.own(each)
        try:
            for each in [] if wait else later:
                record.own(each)
        except QuotaError as error:
            wait = waiting_detail(str(error))
        record.update(queue)
    except TesferryError:
        with suppress(TesferryError):  # The controller finishes what cannot be undone now.
            record.update(cleanup.abandon)
            _finish_release(record)
        raise


def _finish_release(record: Record) -> None:
    if record.head.status.phase == Phase.PHASE_RELEASING:
        cleanup.tidy(record, LiveView())


def _repeated(record: Record, task: Task) -> TaskStatus:
    with tolerating(Reason.REASON_NOT_FOUND):
        abandon_if_crashed(record)
        _finish_release(record)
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
        raise busy(record)
    return record.head.status
