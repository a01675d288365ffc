"""Why a Job has no working Pod, and whether it ever will."""

from dataclasses import dataclass
from datetime import UTC, datetime

from tesferry_kube import pods, refusals
from tesferry_kube.api import Object
from tesferry_kube.records import Record
from tesferry_planner.controller.views import LiveView

_ZERO_REQUESTS = (
    ". In one Pod, each executor after the first requests 0. Drop that rule of the LimitRange, or "
    "set Kubernetes.Layout to split"
)


@dataclass(frozen=True)
class Diagnosis:
    """`failure` completes "the worker …". Without one, `reason` may say what it waits for."""

    failure: str = ""
    reason: str = ""
    # It waits for quota, a queue manager or a node.
    is_queued: bool = False
    lacks_quota: bool = False
    # The Job controller has yet to try to create its Pod.
    is_untried: bool = False


def diagnose(
    record: Record, view: LiveView, role: str, its_pods: list[Object], clock: pods.StartClock
) -> Diagnosis:
    """`its_pods` are oldest first."""
    job = view.job(record, role)
    if job is None or "deletionTimestamp" in job["metadata"]:
        return Diagnosis(failure="was lost: its Job was deleted")
    conditions = {
        each["type"]: each
        for each in job["status"].get("conditions", [])
        if each["status"] == "True"
    }
    if conditions.keys() & {"Failed", "Complete"}:
        last = (its_pods and pods.trouble(its_pods[-1])) or "its Pod was deleted"
        return Diagnosis(failure=f"was lost too often. The last time: {last}")
    if job["spec"].get("suspend"):
        began = conditions.get("Suspended", {}).get("lastTransitionTime")
        reason = "its Job is suspended, until a queue manager such as Kueue admits it"
        return queued(reason, clock, _queued_since(record, began))
    if live := list(filter(pods.is_live, its_pods)):
        return _diagnose_pod(record, live[-1], clock)
    since = _time(its_pods[-1]["metadata"]["creationTimestamp"]) if its_pods else None
    events = [each for each in view.refusals(record, job) if not since or _last(each) > since]
    if events:
        return _diagnose_refusal(record, sorted(events, key=_last), clock)
    if record.head.worker or its_pods:
        return Diagnosis()  # The Job is pausing between two Pods.
    if clock.has_queued_too_long(_queued_since(record, job["metadata"]["creationTimestamp"])):
        return Diagnosis(failure="could not start: its Job created no Pod in the time allowed")
    return Diagnosis(is_untried=True)


def queued(
    reason: str, clock: pods.StartClock, since: datetime, *, lacks_quota: bool = False
) -> Diagnosis:
    if clock.has_queued_too_long(since):
        return Diagnosis(failure=f"could not start within {clock.queue_limit_name}: {reason}")
    return Diagnosis(reason=reason, is_queued=True, lacks_quota=lacks_quota)


def _diagnose_pod(record: Record, pod: Object, clock: pods.StartClock) -> Diagnosis:
    since = _queued_since(record, pod["metadata"]["creationTimestamp"])
    if pods.is_queued(pod) and (reason := pods.trouble(pod)):
        return queued(reason, clock, since)
    if not pods.is_working(pod) and clock.is_overdue(pod, since):
        return Diagnosis(failure=f"could not start: {pods.explain(record.api, pod)}")
    return Diagnosis(reason=pods.trouble(pod), is_queued=pods.is_queued(pod))


def _diagnose_refusal(record: Record, events: list[Object], clock: pods.StartClock) -> Diagnosis:
    cause = pods.cause(events[-1])
    if refusals.is_permanent(cause):
        is_zero = record.head.single_pod and "request is 0" in cause
        return Diagnosis(failure=f"could not start: {cause}{_ZERO_REQUESTS if is_zero else ''}")
    is_quota = refusals.is_quota_wait(cause)
    for event in reversed(events):
        if refusals.is_quota_wait(event.get("message", "")) != is_quota:
            break
        began = event.get("firstTimestamp") or event["metadata"]["creationTimestamp"]
    if is_quota:
        since = _queued_since(record, began)
        return queued(refusals.without_name(cause), clock, since, lacks_quota=True)
    # Kubernetes merges similar events, so this one may have the first time of a wait for quota.
    if record.head.waits_for_quota:
        clock.left_quota_at = datetime.now(UTC)
    refused_for = datetime.now(UTC) - max(_time(began), clock.left_quota_at)
    if refused_for > record.head.start_timeout.ToTimedelta():
        return Diagnosis(failure=f"could not start: {cause}")
    return Diagnosis(reason=cause)


def _queued_since(record: Record, this_wait_began: str | None) -> datetime:
    """A task's first wait counts from its submit, and that of a later Pod from its own start."""
    head = record.head
    if head.HasField("queueing") and not (head.worker or head.HasField("checkpoint")):
        return head.status.create_time.ToDatetime(UTC)
    return _time(this_wait_began) if this_wait_began else datetime.now(UTC)


def _last(event: Object) -> datetime:
    return _time(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])


def _time(timestamp: str) -> datetime:
    return datetime.fromisoformat(timestamp)
