"""What the cluster shows of a task: asked of the API server, or remembered from watches."""

from collections.abc import Callable

from tesferry.v1.events_pb2 import Wait
from tesferry_kube import names, pods
from tesferry_kube.api import Labels, Object
from tesferry_kube.cache import Cache
from tesferry_kube.quantities import amounts_of
from tesferry_kube.records import KubernetesRecord

_REFUSALS = {"reason": "FailedCreate", "involvedObject.kind": "Job"}
_OF_CLAIMS = {"involvedObject.kind": "PersistentVolumeClaim"}
_OF_WORKLOADS = {"involvedObject.kind": "Workload"}
_PROVISIONING = ("FailedBinding", "ProvisioningFailed", "ProvisioningSucceeded")


class LiveView:
    """Each answer is current, and costs a request."""

    is_live = True

    def pods(self, record: KubernetesRecord) -> list[Object]:
        return list(record.api.all("Pod", record.owned))

    def job(self, record: KubernetesRecord, role: str) -> Object | None:
        return record.get_owned("Job", role)

    def create_failures(self, record: KubernetesRecord, job: Object) -> list[Object]:
        """The events that say why the Job's Pod could not be created."""
        about = _REFUSALS | {"involvedObject.uid": job["metadata"]["uid"]}
        return list(record.api.all("Event", {}, about))

    def explain_pending(self, record: KubernetesRecord, pod: Object, wait: Wait) -> None:
        """Add what its events say to the wait of a Pod that has a node and has not started."""
        wait.cause = pods.explain_pending(record.api, pod) or wait.cause
        pods.allow_for_pulls(record.api, pod, wait)

    def claim_events(self, record: KubernetesRecord, pod: Object) -> list[Object]:
        """The events that say whether the Pod's claims got volumes, or why not."""
        about = (_OF_CLAIMS | {"involvedObject.name": name} for name in _claim_names(pod))
        events = (each for fields in about for each in record.api.all("Event", {}, fields))
        return list(filter(_of_provisioning, events))

    def workload_events(self, job: Object) -> list[Object]:
        """Kueue's events about the Job's Workload, whose name is no field to select by."""
        return []

    def deleted_pods(self, record: KubernetesRecord) -> list[Object]:
        """The last state of the task's Pods that the cluster took away, and that are gone."""
        return []

    def forget(self, name: str) -> None:
        """The record of this name is gone."""


class CachedView(LiveView):
    """Answers cost nothing, and may be late.

    `on_change` gets the name of the task's ConfigMap, and `on_pod_end` hears that quota came free.
    """

    is_live = False

    def __init__(self, on_change: Callable[[str], None], on_pod_end: Callable[[], None]) -> None:
        self._on_change, self._on_pod_end = on_change, on_pod_end
        self._deleted_pods: dict[str, list[Object]] = {}
        owned: Labels = {names.OWNER: ""}
        self._pods = Cache(
            "Pod", owned, {}, convert=_slim, index=_owner, on_change=self._pod_changed
        )
        self._jobs = Cache(
            "Job", owned, {}, convert=_slim, index=_owner, on_change=self._job_changed
        )
        self._events: Cache[Object] = Cache(
            "Event",
            {},
            _REFUSALS,
            convert=dict,
            index=lambda event: event["involvedObject"].get("uid", ""),
            on_change=self._event_changed,
        )
        self._claim_events = Cache(
            "Event",
            {},
            _OF_CLAIMS,
            convert=_of_provisioning,
            index=lambda event: event["involvedObject"]["name"],
            on_change=lambda old, new: None,  # A claim's name does not tell its task. Sweeps look.
        )
        self._workload_events: Cache[Object] = Cache(
            "Event",
            {},
            _OF_WORKLOADS,
            convert=dict,
            index=_job_of_workload,
            on_change=lambda old, new: None,  # Kueue repeats itself often. Sweeps look.
        )
        events = self._events, self._claim_events, self._workload_events
        self.caches = (self._pods, self._jobs, *events)

    def pods(self, record: KubernetesRecord) -> list[Object]:
        return self._pods.group(record.uid)

    def explain_pending(self, record: KubernetesRecord, pod: Object, wait: Wait) -> None:
        """A Pod's events are not watched. They are read before its task is given up."""

    def deleted_pods(self, record: KubernetesRecord) -> list[Object]:
        return self._deleted_pods.get(record.name, [])

    def forget(self, name: str) -> None:
        self._deleted_pods.pop(name, None)

    def job(self, record: KubernetesRecord, role: str) -> Object | None:
        found = self._jobs.get(names.object_name(role, record.task_id))
        return found if found and record.owns(found) else super().job(record, role)

    def create_failures(self, record: KubernetesRecord, job: Object) -> list[Object]:
        return self._events.group(job["metadata"]["uid"])

    def claim_events(self, record: KubernetesRecord, pod: Object) -> list[Object]:
        return [each for name in pod["spec"]["claims"] for each in self._claim_events.group(name)]

    def workload_events(self, job: Object) -> list[Object]:
        return self._workload_events.group(job["metadata"]["name"])

    def _pod_changed(self, old: Object | None, new: Object | None) -> None:
        name = _record_name(new or old or {})
        if old and not new and pods.interruption(old):
            self._deleted_pods.setdefault(name, []).append(old)
        if old and not pods.is_finished(old) and (not new or pods.is_finished(new)):
            self._on_pod_end()
        self._on_change(name)

    def _job_changed(self, old: Object | None, new: Object | None) -> None:
        self._on_change(_record_name(new or old or {}))

    def _event_changed(self, old: Object | None, new: Object | None) -> None:
        if new:
            self._on_change(names.record_name(new["involvedObject"]["name"].partition("-")[2]))


def with_role(found: list[Object], role: str) -> list[Object]:
    """Oldest first."""
    chosen = [pod for pod in found if pod["metadata"]["labels"].get(names.ROLE) == role]
    return sorted(chosen, key=lambda pod: pod["metadata"]["creationTimestamp"])


def _slim(found: Object) -> Object:
    """A spec is most of an object, and little of it is read."""
    is_suspended = found.get("spec", {}).get("suspend", False)
    containers = [{"resources": {"requests": each}} for each in amounts_of(found)]
    spec = {"suspend": is_suspended, "claims": _claim_names(found), "containers": containers}
    return found | {"spec": spec}


def _claim_names(pod: Object) -> list[str]:
    """With those that Kubernetes makes for ephemeral volumes."""
    return [
        each.get("persistentVolumeClaim", {}).get("claimName")
        or f"{pod['metadata']['name']}-{each['name']}"
        for each in pod.get("spec", {}).get("volumes", [])
        if each.keys() & {"persistentVolumeClaim", "ephemeral"}
    ]


def _of_provisioning(event: Object) -> Object | None:
    return event if event.get("reason") in _PROVISIONING else None


def _job_of_workload(event: Object) -> str:
    """Kueue names a Workload job-NAME-HASH."""
    return str(event["involvedObject"]["name"]).removeprefix("job-").rpartition("-")[0]


def _owner(found: Object) -> str:
    return str(found["metadata"]["labels"][names.OWNER])


def _record_name(found: Object) -> str:
    return names.record_name(found["metadata"]["labels"].get(names.TASK, ""))
