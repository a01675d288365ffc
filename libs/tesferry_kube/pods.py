"""Reading a Pod's status: whether it works, and if not, why."""

from datetime import UTC, datetime, timedelta

from tesferry.v1.planner_pb2 import Interruption
from tesferry.v1.stored_pb2 import TaskHead
from tesferry_kube.api import Api, Object

# A Pod annotation: the containers, init containers too, that run the worker, joined by commas.
# A Pod of an earlier release has none, and there they are all the ordinary containers.
WORKER_CONTAINERS = "tesferry/worker-containers"

_HOPELESS = {"InvalidImageName", "ErrImageNeverPull"}
_PULL_FAILED = {"ErrImagePull", "ImagePullBackOff"}
_STARTING = {"ContainerCreating", "PodInitializing"}
_NODE_GONE = {"DeletionByPodGC", "NodeLost", "NodeShutdown", "Shutdown", "Terminated"}
_PREEMPTED = {"PreemptionByScheduler", "PreemptionByKubeScheduler", "Preempting"}
# A registry that fails for this long is not about to recover.
_PULL_PATIENCE = timedelta(minutes=2)
# The Pods of a lost node are never confirmed gone.
_DELETION_PATIENCE = timedelta(minutes=1)
_LONGEST_CAUSE = 2000


class StartClock:
    """Decides when to give up on a Pod that is not working yet. Keep one for each such wait."""

    def __init__(self, head: TaskHead) -> None:
        self._start_timeout = head.start_timeout.ToTimedelta()
        self._queues = head.HasField("queueing")
        queue_timeout = head.queueing.timeout.ToTimedelta()
        self._queue_limit = queue_timeout if self._queues else self._start_timeout
        self.limits_queueing = bool(self._queue_limit)
        self.queue_limit_name = "QueueTimeout" if self._queues else "StartTimeout"
        # When a wait for quota last gave way to some other refusal of the Pod.
        self.left_quota_at = datetime.min.replace(tzinfo=UTC)
        self._first_pull_failures: dict[str, datetime] = {}

    def has_queued_too_long(self, since: datetime) -> bool:
        """For a wait for quota, a queue manager or a node."""
        return self.limits_queueing and datetime.now(UTC) - since > self._queue_limit

    def is_overdue(self, pod: Object, queued_since: datetime) -> bool:
        if is_queued(pod):
            return self.has_queued_too_long(queued_since)
        now = datetime.now(UTC)
        for container in _containers(pod):
            name, state = container["name"], container["state"]
            if "waiting" not in state:
                self._first_pull_failures.pop(name, None)
            elif state["waiting"].get("reason") in _PULL_FAILED:
                first = self._first_pull_failures.setdefault(name, now)
                if now - first > _PULL_PATIENCE:
                    return True
        return is_overdue(pod, self._start_timeout, from_creation=not self._queues)


def age(timestamp: str) -> timedelta:
    return datetime.now(UTC) - datetime.fromisoformat(timestamp)


def is_live(pod: Object) -> bool:
    """Whether it runs or may yet run."""
    return not is_finished(pod) and "deletionTimestamp" not in pod["metadata"]


def is_finished(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def is_queued(pod: Object) -> bool:
    """Whether it has no node yet."""
    status = pod["status"]
    is_scheduled = _condition(pod, "PodScheduled").get("status") == "True"
    return status.get("phase") == "Pending" and not is_scheduled and not _containers(pod)


def is_working(pod: Object) -> bool:
    """Whether the worker in it is running."""
    running = ["running" in state for state in worker_states(pod)]
    is_annotated = WORKER_CONTAINERS in pod["metadata"].get("annotations", {})
    return is_live(pod) and any(running) and (is_annotated or all(running))


def worker_states(pod: Object) -> list[Object]:
    if named := pod["metadata"].get("annotations", {}).get(WORKER_CONTAINERS):
        return [each["state"] for each in _containers(pod) if each["name"] in named.split(",")]
    return [each["state"] for each in pod["status"].get("containerStatuses", [])]


def is_abandoned(pod: Object) -> bool:
    """Whether it should have been gone long ago."""
    due = pod["metadata"].get("deletionTimestamp")
    return bool(due) and age(due) > _DELETION_PATIENCE


def container_state(pod: Object, name: str) -> Object:
    return next((each["state"] for each in _containers(pod) if each["name"] == name), {})


def is_overdue(pod: Object, timeout: timedelta, *, from_creation: bool = True) -> bool:
    """For a Pod that is not working: whether it has taken too long to start, or never can."""
    ended = [state["terminated"] for state in worker_states(pod) if "terminated" in state]
    if any(
        each["state"].get("waiting", {}).get("reason") in _HOPELESS for each in _containers(pod)
    ):
        return True
    if ended:
        # It did start. Its next container is due, or it is about to fail and be replaced.
        return all(each.get("finishedAt") and age(each["finishedAt"]) > timeout for each in ended)
    scheduled = None if from_creation else _condition(pod, "PodScheduled").get("lastTransitionTime")
    return age(scheduled or pod["metadata"]["creationTimestamp"]) > timeout


def interruption(pod: Object) -> Interruption.ValueType:
    """How the cluster took the Pod away. A plain deletion, or a limit of its own, is none."""
    target = _disruption_target(pod)
    reasons = {target.get("reason"), pod["status"].get("reason")}
    # A taint evicts from a sound node too, but there the Pod is still ready.
    is_ready = _condition(pod, "Ready").get("status") == "True"
    if reasons & _NODE_GONE or ("DeletionByTaintManager" in reasons and not is_ready):
        return Interruption.INTERRUPTION_NODE_LOST
    if reasons & _PREEMPTED:
        return Interruption.INTERRUPTION_PREEMPTED
    return Interruption.INTERRUPTION_EVICTED if target else Interruption.INTERRUPTION_UNSPECIFIED


def disruption(pod: Object) -> str:
    """Why the cluster, and not its own program, ends or has ended the Pod. Else ""."""
    report = pod["status"] if "reason" in pod["status"] else _disruption_target(pod)
    if interruption(pod) == Interruption.INTERRUPTION_NODE_LOST:
        return f"its node was lost ({cause(report)})"
    if report:
        return cause(report)
    return "its Pod was deleted" if "deletionTimestamp" in pod["metadata"] else ""


def trouble(pod: Object) -> str:
    """All that the Pod's status shows to be wrong, or ""."""
    if why := disruption(pod):
        return why
    scheduled = _condition(pod, "PodScheduled")
    causes = [cause(scheduled)] if scheduled.get("status") == "False" else []
    for container in _containers(pod):
        state = container["state"]
        waiting = state.get("waiting", {})
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated", {})
        if ended.get("exitCode"):
            code = ended["exitCode"]
            causes.append(f"container {container['name']} exited with {code}, {cause(ended)}")
        elif "reason" in waiting and waiting["reason"] not in _STARTING:
            causes.append(f"container {container['name']}: {cause(waiting)}")
    return "; ".join(causes)


def explain(api: Api, stuck: Object) -> str:
    """Why a Pod or Job does not get on, from its status or else from its last warning."""
    if stuck["kind"] == "Pod" and (why := trouble(stuck)):
        return why
    about = {"involvedObject.uid": stuck["metadata"]["uid"], "type": "Warning"}
    events = sorted(api.all("Event", {}, about), key=lambda each: each.get("lastTimestamp") or "")
    return cause(events[-1]) if events else "Kubernetes gave no reason in the time allowed"


def cause(report: Object) -> str:
    message = " ".join(report.get("message", "").split())[-_LONGEST_CAUSE:].rstrip(".")
    return ": ".join(filter(None, (report.get("reason"), message)))


def _containers(pod: Object) -> list[Object]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def _condition(pod: Object, kind: str) -> Object:
    return next((each for each in pod["status"].get("conditions", []) if each["type"] == kind), {})


def _disruption_target(pod: Object) -> Object:
    condition = _condition(pod, "DisruptionTarget")
    return condition if condition.get("status") == "True" else {}
