"""What it takes for a worker and its executors to share one Pod, and when they cannot.

transfer    sidecar          holds the store credentials
image-N     init containers  one for each image, which saves its files that mounts would hide
stage       init container   stages, so that every file which executors mount exists
worker      container        starts executors in turn, reads their statuses, and publishes
executor-N  containers       each a launcher that waits until the worker lets it begin
"""

from collections.abc import Iterator

from tesferry.errors import quoted
from tesferry.settings import LAUNCH_DIRECTORY
from tesferry.v1.config_pb2 import KubernetesConfig
from tesferry_kube import sidecar
from tesferry_kube.api import Object
from tesferry_kube.placement import with_scheduling_of
from tesferry_kube.pod_templates import PodTemplate
from tesferry_kube.templates import merged

STAGE_CONTAINER = "stage"
# An emptyDir with a directory for each executor. The worker mounts all, an executor only its own.
LAUNCH_VOLUME = "tesferry-launch"
# Before staging, the launcher is only where the sidecar has put it.
LAUNCHER_MOUNT = {"name": LAUNCH_VOLUME, "mountPath": LAUNCH_DIRECTORY, "subPath": "first"}
# The worker's exit code when the task needs no other Pod, though this one will count as failed.
NO_REPLACEMENT = 10
# A Pod's containers share these, so a root executor could send the sidecar's logins to any address.
# Each executor mounts a copy instead, from its launch directory.
RESOLVER_FILES = ("hosts", "resolv.conf")

# In one Pod these would let an executor see the worker's and the sidecar's processes and files.
_SHARED_PROCESSES = ("shareProcessNamespace", "hostPID")
_USER_KEYS = ("runAsUser", "runAsGroup", "runAsNonRoot")
_NOT_FOR_INIT_CONTAINERS = ("lifecycle", "livenessProbe", "readinessProbe", "startupProbe", "ports")
# Any other resource is a device or the like, which one container has to itself.
_SHARABLE = {"cpu", "memory", "ephemeral-storage"}


def executor_container(index: int) -> str:
    return f"executor-{index}"


def obstacles(
    section: KubernetesConfig, worker: PodTemplate, executor: PodTemplate, containers: list[Object]
) -> Iterator[str]:
    """Why one Pod cannot run these executor containers as Pods of their own would."""
    resources = containers[0].get("resources", {}) if containers else {}
    devices = sorted(resources.get("limits", {}).keys() - _SHARABLE)
    if devices and len(containers) > 1:
        yield f"its executors each need {', '.join(devices)}, which containers cannot share"
    spec = executor.pod.get("spec", {})
    if executor.others() or executor.listed("initContainers"):
        yield "its executors' Pod template has containers besides the executor"
    if spec.keys() & {"serviceAccountName", "serviceAccount"}:
        yield "its executors' Pod template has a service account of its own"
    for key in _SHARED_PROCESSES:
        if spec.get(key) or worker.pod.get("spec", {}).get(key):
            yield f"a Pod template sets {key}, which would show executors the credentials"
    if worker.pod.get("spec", {}).get("hostIPC") and not spec.get("hostIPC"):
        yield "the worker's Pod template sets hostIPC, which executors would then get too"
    own = {volume["name"]: volume for volume in executor.listed("volumes")}
    for volume in worker.listed("volumes"):
        if own.get(volume["name"], volume) != volume:
            yield f"the Pod templates each have a different volume {quoted(volume['name'])}"
    for cause in _shared_identities(section, worker, executor, containers):
        yield f"{cause}, which would give executors the sidecar's identity"


def _shared_identities(
    section: KubernetesConfig, worker: PodTemplate, executor: PodTemplate, containers: list[Object]
) -> Iterator[str]:
    pod = shared_template(worker, executor)
    if section.sidecar.node_role:
        yield "Kubernetes.Sidecar.NodeRole is set"
    # Network policies do not apply to the node's own network.
    if pod["spec"].get("hostNetwork") and not executor.pod.get("spec", {}).get("hostNetwork"):
        yield "the worker's Pod template sets hostNetwork"
    for key in sidecar.PROXY_ANNOTATIONS:
        if key in pod.get("metadata", {}).get("annotations", {}):
            yield f"a Pod template has the annotation {key}"
    if token := sidecar.mounted_token(containers, pod["spec"]["volumes"]):
        yield f"its executors mount the token volume {quoted(token)}"


def executors_token(pod: Object) -> str:
    """The name of a token volume that a webhook has mounted in an executor of the Pod, or ""."""
    containers = pod["spec"]["containers"]
    names = set(map(executor_container, range(len(containers))))
    executors = (each for each in containers if each["name"] in names)
    return sidecar.mounted_token(executors, pod["spec"]["volumes"])


def shared_template(worker: PodTemplate, executor: PodTemplate) -> Object:
    """Both templates as one. Where they differ, the executors' decides."""
    pod = merged(worker.pod, {"spec": {"securityContext": {}}})
    for key in _USER_KEYS:  # tesferry's containers name their user, and images keep their own.
        pod["spec"]["securityContext"].pop(key, None)
    pod = with_scheduling_of(pod, executor.pod)
    pod["spec"]["volumes"] = list({v["name"]: v for v in pod["spec"].get("volumes", [])}.values())
    return pod


def providing_launcher(transfer: Object) -> Object:
    """The sidecar, with a hook that the next init container waits for. It saves a container."""
    target = f"{LAUNCH_DIRECTORY}/launcher"
    copy = f'test -e {target} || cp "$(command -v tesferry-launcher)" {target}'
    provider = merged(transfer, {"volumeMounts": [LAUNCHER_MOUNT], "lifecycle": {}})
    provider["lifecycle"]["postStart"] = {"exec": {"command": ["sh", "-c", copy]}}
    return provider


def stage_container(worker: Object) -> Object:
    container = {key: value for key, value in worker.items() if key not in _NOT_FOR_INIT_CONTAINERS}
    return container | {"name": STAGE_CONTAINER, "args": [*worker["args"], "--stage"]}


def executor_containers(containers: list[Object]) -> list[Object]:
    """They run one at a time, so only the first requests resources, which the whole Pod then has.

    The others request 0 outright: Kubernetes would make a limit, or a LimitRange, their request.
    """
    shared = []
    for index, container in enumerate(containers):
        resources = container["resources"]
        named = {"cpu", "memory", *resources["requests"], *resources["limits"]}
        mounted = {mount["mountPath"] for mount in container["volumeMounts"]}
        changes = {
            "volumeMounts": [
                {"name": LAUNCH_VOLUME, "mountPath": f"/etc/{name}", "subPath": f"{index}/{name}"}
                for name in RESOLVER_FILES
                if f"/etc/{name}" not in mounted
            ],
            "name": executor_container(index),
            "resources": {"requests": dict.fromkeys(sorted(named), "0")} if index else {},
            # Raw sockets would let it read and forge the traffic of the worker and the sidecar.
            "securityContext": {"capabilities": {"drop": ["NET_RAW"]}},
        }
        shared.append(merged(container, changes))
    return shared


def failure_policy(worker_container: str) -> Object:
    """A Pod whose executor failed has failed too, and its Job would otherwise start another."""
    ended = {"operator": "In", "values": [NO_REPLACEMENT]}
    return {
        "rules": [
            {"action": "FailJob", "onExitCodes": ended | {"containerName": name}}
            for name in (STAGE_CONTAINER, worker_container)
        ]
    }
