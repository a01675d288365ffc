"""The operator's Pod templates, as they apply to one task."""

from dataclasses import dataclass

from google.protobuf.struct_pb2 import Struct

from tesferry.backend_parameters import Placement
from tesferry.documents.findings import Findings
from tesferry.errors import quoted
from tesferry.v1.config_pb2 import Config
from tesferry.v1.task_pb2 import Task
from tesferry_kube.api import Object
from tesferry_kube.placement import in_zones, preemptible_nodes, with_scheduling_of
from tesferry_kube.templates import merged, render, template_values

_NAMED_LISTS = ("containers", "initContainers", "volumes")


@dataclass(frozen=True)
class PodTemplate:
    """A native PodTemplateSpec, and the name of its container that does the work."""

    pod: Object
    container_name: str

    def listed(self, key: str) -> list[Object]:
        return list(self.pod.get("spec", {}).get(key, []))

    def container(self, name: str = "", key: str = "containers") -> Object:
        """The container of that name, by default the one that does the work. It may be empty."""
        name = name or self.container_name
        return next((each for each in self.listed(key) if each["name"] == name), {"name": name})

    def others(self, name: str = "", key: str = "containers") -> list[Object]:
        return [each for each in self.listed(key) if each["name"] != (name or self.container_name)]


def pod_templates(
    task: Task, config: Config, placement: Placement, findings: Findings
) -> tuple[PodTemplate, PodTemplate]:
    """The worker's template, and the executors' with the task's profile and choice of nodes."""
    section, values = config.kubernetes, template_values(task, config)

    def rendered(template: Struct, key: str) -> Object:
        field = f"Kubernetes.{key}"
        return _checked(render(template, field, values, findings), field, findings)

    worker = rendered(section.worker_pod_template, "WorkerPodTemplate")
    executor = rendered(section.executor_pod_template, "ExecutorPodTemplate")
    profiles: dict[str, Object] = {}
    for index, profile in enumerate(section.profiles):
        if not profile.name or profile.name in profiles:
            findings.refuse(f"Kubernetes.Profiles[{index}].Name", "must be set, and unique.")
        profiles[profile.name] = rendered(profile.pod_template, f"Profiles[{index}].PodTemplate")
    preemptible = preemptible_nodes(section, values, findings)
    findings.check()

    executor = _overlaid(executor, profiles.get(placement.profile, {}))
    executor = in_zones(
        merged(executor, preemptible if placement.preemptible else {}), placement.zones
    )
    templates = (
        _chosen(worker, section.storage.worker_container, "Worker", findings),
        _chosen(executor, section.storage.executor_container, "Executor", findings),
    )
    findings.check()
    return templates


def _checked(pod: Object, field: str, findings: Findings) -> Object:
    spec = pod.get("spec", {})
    if pod.keys() - {"metadata", "spec"} or not all(isinstance(v, dict) for v in pod.values()):
        findings.refuse(field, "must have only the mappings `metadata` and `spec`.")
        return {}
    for key in _NAMED_LISTS:
        listed = spec.get(key, [])
        if not isinstance(listed, list) or not all(
            isinstance(each, dict) and "name" in each for each in listed
        ):
            findings.refuse(f"{field}.spec.{key}", "must be a list, each with a name.")
    for key in ("affinity", "securityContext"):
        if not isinstance(spec.get(key, {}), dict):
            findings.refuse(f"{field}.spec.{key}", "must be a mapping.")
    return pod


def _overlaid(template: Object, profile: Object) -> Object:
    """A container or volume that both have is merged into one."""
    pod = with_scheduling_of(template, profile)
    for key in pod.get("spec", {}).keys() & _NAMED_LISTS:
        by_name: dict[str, Object] = {}
        for each in pod["spec"][key]:
            by_name[each["name"]] = merged(by_name.get(each["name"], {}), each)
        pod["spec"][key] = list(by_name.values())
    return pod


def _chosen(pod: Object, chosen: str, role: str, findings: Findings) -> PodTemplate:
    listed = [each["name"] for each in pod.get("spec", {}).get("containers", [])]
    name: str = chosen or (listed[0] if listed else role.lower())
    if listed and (name not in listed or (len(listed) > 1 and not chosen)):
        findings.refuse(
            f"Kubernetes.Storage.{role}Container",
            f"must name a container of {role}PodTemplate: {', '.join(map(quoted, listed))}.",
        )
    return PodTemplate(pod, name)
