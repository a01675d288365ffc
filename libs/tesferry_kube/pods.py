"""Reading a Pod's status: whether it works, and if not, why."""

from datetime import UTC, datetime, timedelta

from tesferry_kube.api import Api, Object

_HOPELESS = {"InvalidImageName", "ErrImageNeverPull"}
_PULL_FAILED = {"ErrImagePull", "ImagePullBackOff"}
_STARTING = {"ContainerCreating", "PodInitializing"}
# A registry that fails for this long is not about to recover.
_PULL_PATIENCE = timedelta(minutes=2)
# The Pods of a lost node are never confirmed gone.
_DELETION_PATIENCE = timedelta(minutes=1)
_LONGEST_CAUSE = 2000


def age(timestamp: str) -> timedelta:
    return datetime.now(UTC) - datetime.fromisoformat(timestamp)


def is_live(pod: Object) -> bool:
    """Whether it runs or may yet run."""
    is_finished = pod["status"].get("phase") in ("Succeeded", "Failed")
    return not is_finished and "deletionTimestamp" not in pod["metadata"]


def is_working(pod: Object) -> bool:
    containers = pod["status"].get("containerStatuses", [])
    return is_live(pod) and bool(containers) and all("running" in c["state"] for c in containers)


def is_abandoned(pod: Object) -> bool:
    """Whether it should have been gone long ago."""
    due = pod["metadata"].get("deletionTimestamp")
    return bool(due) and age(due) > _DELETION_PATIENCE


def container_state(pod: Object, name: str) -> Object:
    statuses = pod["status"].get("containerStatuses", [])
    return next((each["state"] for each in statuses if each["name"] == name), {})


def is_overdue(pod: Object, timeout: timedelta) -> bool:
    """For a Pod that is not working: whether to give up on it."""
    states = [each["state"] for each in pod["status"].get("containerStatuses", [])]
    if ends := [state["terminated"].get("finishedAt") for state in states if "terminated" in state]:
        # It did start, and is about to fail and be replaced, unless another container holds it up.
        return all(end and age(end) > timeout for end in ends)
    reasons = {each["state"].get("waiting", {}).get("reason") for each in _containers(pod)}
    if reasons & _PULL_FAILED and age(pod["status"]["startTime"]) > _PULL_PATIENCE:
        return True
    return bool(reasons & _HOPELESS) or age(pod["metadata"]["creationTimestamp"]) > timeout


def disruption(pod: Object) -> str:
    """Why the cluster, and not its own program, ends or has ended the Pod. Else ""."""
    status = pod["status"]
    if "reason" in status:
        return cause(status)
    for condition in status.get("conditions", []):
        if (condition["type"], condition["status"]) == ("DisruptionTarget", "True"):
            return cause(condition)
    return "its Pod was deleted" if "deletionTimestamp" in pod["metadata"] else ""


def trouble(pod: Object) -> str:
    """All that the Pod's status shows to be wrong, or ""."""
    if why := disruption(pod):
        return why
    causes = [
        cause(condition)
        for condition in pod["status"].get("conditions", [])
        if (condition["type"], condition["status"]) == ("PodScheduled", "False")
    ]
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
    return cause(events[-1]) if events else "Kubernetes gave no reason within StartTimeout"


def _containers(pod: Object) -> list[Object]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def cause(report: Object) -> str:
    message = " ".join(report.get("message", "").split())[-_LONGEST_CAUSE:].rstrip(".")
    return ": ".join(filter(None, (report.get("reason"), message)))
