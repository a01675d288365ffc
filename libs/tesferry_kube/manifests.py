"""A task's Job and Pods, as plain data.

Each is three layers: defaults, the operator's template, and what the task cannot run without.
Of a task's text only its images and paths are in them, in fields that Kubernetes never expands.
"""

import math
from collections.abc import Mapping
from copy import deepcopy

from google.protobuf.struct_pb2 import Struct

from tesferry.documents.findings import Findings
from tesferry.errors import quoted
from tesferry.files import paths
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.stored_pb2 import Submission
from tesferry_kube import names, sidecar
from tesferry_kube.api import Object
from tesferry_kube.settings import LAUNCH_DIRECTORY
from tesferry_kube.templates import merged, render, template_values
from tesferry_kube.volumes import check_mount_paths, task_volumes

TLS_DIRECTORY = "/etc/tesferry/tls"

_WORKER_REPLACEMENTS = 4
_TOKEN_DIRECTORY = "/var/run/secrets/kubernetes.io/serviceaccount"
_TOKEN = {
    "projected": {
        "sources": [
            {"serviceAccountToken": {"path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt"}},
        ]
    }
}
_POD_DEFAULTS = {
    "spec": {
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 10,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
    }
}
_POD_RULES = {"spec": {"restartPolicy": "Never", "automountServiceAccountToken": False}}
_UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_CONTAINER_DEFAULTS = {
    "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}},
    "terminationMessagePolicy": "FallbackToLogsOnError",
    "securityContext": _UNPRIVILEGED | {"readOnlyRootFilesystem": True},
}


class Manifests:
    """Raises InvalidError, when made or asked, with the problems of the submission's config."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._task_id = submission.task.id
        self._section = section = submission.config.kubernetes
        self._findings = Findings(Reason.REASON_INVALID_CONFIG)
        self.volumes = task_volumes(submission.task, submission.config, self._findings)
        self._worker_template = self._template(section.worker_pod_template, "WorkerPodTemplate")
        self._executor_template = self._template(
            section.executor_pod_template, "ExecutorPodTemplate"
        )
        self._findings.check()
        self.worker_container = self._choose(
            self._worker_template, section.storage.worker_container, "Worker"
        )
        self.executor_container = self._choose(
            self._executor_template, section.storage.executor_container, "Executor"
        )
        self._findings.check()

    def storage(self) -> list[Object]:
        """The PersistentVolumes and claims that the task creates."""
        claims = [claim.manifest for claim in self.volumes.claims.values() if claim.manifest]
        return self.volumes.persistent_volumes + claims

    def worker_job(self) -> Object:
        environment, sources = sidecar.store_access(self._submission.config)
        return self._job("worker", self.volumes.mounts, environment, sources)

    def cleaner_job(self) -> Object:
        """A worker with the workspace alone, to remove it for a task that has no worker left."""
        return self._job("cleaner", [], [], {})

    def executor_pod(self, index: int) -> Object:
        task, plan = self._submission.task, self._submission.plan
        executor, workspace = task.executors[index], self.volumes.workspace
        mounts: list[Object] = [
            {"name": workspace, "mountPath": each.path, "subPath": f"{task.id}/{each.sub_path}"}
            for each in plan.mounts
        ]
        mounts += [
            {
                "name": each.volume,
                "mountPath": each.path,
                "subPath": each.sub_path,
                "readOnly": True,
            }
            for each in plan.binds
        ]
        launch = f"{task.id}{launch_directory(index)}"
        mounts.append({"name": workspace, "mountPath": LAUNCH_DIRECTORY, "subPath": launch})
        container: Object = {
            "image": executor.image,
            "command": [f"{LAUNCH_DIRECTORY}/launcher"],
            "args": [],
            "env": [{"name": "TES_WORK_DIR", "value": "/"}],
            "volumeMounts": mounts,
            "resources": self._executor_resources(),
        }
        if executor.workdir:
            container["workingDir"] = paths.normalise(executor.workdir)
        spec: Object = {"volumes": self._claim_volumes(mounts)}
        if self._submission.same_node:
            beside_worker = {
                "labelSelector": {"matchLabels": names.labels("worker", task.id)},
                "topologyKey": "kubernetes.io/hostname",
            }
            required = {"requiredDuringSchedulingIgnoredDuringExecution": [beside_worker]}
            spec["affinity"] = {"podAffinity": required}
        metadata = names.metadata("executor", task.id, self._section.jobs_namespace, index)
        pod = merged(
            _POD_DEFAULTS,
            _without_role(self.executor_container),
            self._executor_template,
            _POD_RULES,
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec},
        )
        defaults = {}
        if self._section.HasField("run_as_user"):
            defaults = {"securityContext": _UNPRIVILEGED | self._user()}
        _place(pod, "containers", self.executor_container, defaults, container)
        return deepcopy(pod)

    def _job(
        self,
        role: str,
        store_mounts: list[Object],
        store_environment: list[Object],
        store_sources: Mapping[str, Object],
    ) -> Object:
        config = self._submission.config
        shared: list[Object] = [
            {"name": self.volumes.workspace, "mountPath": config.worker.work_dir},
            {"name": "tesferry-tmp", "mountPath": "/tmp"},
        ]
        volumes = self._claim_volumes([shared[0], *store_mounts])
        volumes.append({"name": "tesferry-tmp", "emptyDir": {}})

        def mounted(sources: Mapping[str, Object]) -> list[Object]:
            mounts = []
            for path, source in sources.items():
                name = f"tesferry-{len(volumes)}"
                volumes.append({"name": name, **source})
                mounts.append({"name": name, "mountPath": path})
            return mounts

        tls = {"secret": {"secretName": self._section.client_tls_secret}}
        worker = {
            "args": ["pod", "work", "--namespace", self._section.jobs_namespace, self._task_id],
            "env": [
                {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
            ],
            "volumeMounts": shared + mounted({_TOKEN_DIRECTORY: _TOKEN, TLS_DIRECTORY: tls}),
        }
        sources = dict([sidecar.config_mount(self._task_id), *store_sources.items()])
        transfer: Object = {
            "args": sidecar.ARGUMENTS,
            "restartPolicy": "Always",
            "env": store_environment,
            "volumeMounts": shared + store_mounts + mounted(sources),
        }
        if not self._section.HasField("run_as_user"):
            # Executors leave files of any owner and mode, to be read and removed.
            transfer["securityContext"] = {"capabilities": {"add": ["DAC_OVERRIDE", "FOWNER"]}}

        metadata = names.metadata(role, self._task_id, self._section.jobs_namespace)
        pod = merged(
            _POD_DEFAULTS,
            _without_role(self.worker_container),
            {"spec": {"serviceAccountName": "worker"}},
            self._worker_template,
            _POD_RULES,
            {"metadata": {"labels": metadata["labels"]}, "spec": {"volumes": volumes}},
        )
        defaults = merged(_CONTAINER_DEFAULTS, {"securityContext": self._user()})
        program = {"image": self._section.worker_image, "command": ["tesferry"]}
        _place(pod, "containers", self.worker_container, defaults, program | worker)
        placed = _place(pod, "initContainers", "transfer", defaults, program | transfer)
        check_mount_paths(placed["volumeMounts"], self._findings)
        self._findings.check()
        spec = {"backoffLimit": _WORKER_REPLACEMENTS, "template": deepcopy(pod)}
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}

    def _user(self) -> Object:
        user = self._section.run_as_user
        return {"runAsUser": user, "runAsGroup": user, "runAsNonRoot": bool(user)}

    def _claim_volumes(self, mounts: list[Object]) -> list[Object]:
        used = dict.fromkeys(mount["name"] for mount in mounts)
        return [{"name": name, **self.volumes.claims[name].source()} for name in used]

    def _executor_resources(self) -> Object:
        asked = self._submission.task.resources
        memory = {"memory": f"{math.ceil(asked.ram_gb * 1024)}Mi"} if asked.ram_gb else {}
        cpu = {"cpu": str(asked.cpu_cores)} if asked.cpu_cores else {}
        return {"requests": cpu | memory, "limits": memory}

    def _template(self, template: Struct, key: str) -> Object:
        field = f"Kubernetes.{key}"
        values = template_values(self._submission.task, self._submission.config)
        pod = render(template, field, values, self._findings)
        spec = pod.get("spec", {})
        if pod.keys() - {"metadata", "spec"} or not isinstance(spec, dict):
            self._findings.refuse(field, "must have only the mappings `metadata` and `spec`.")
            return {}
        for key in ("containers", "initContainers"):
            listed = spec.get(key, [])
            if not isinstance(listed, list) or not all(
                isinstance(each, dict) and "name" in each for each in listed
            ):
                self._findings.refuse(f"{field}.spec.{key}", "must be a list, each with a name.")
        return pod

    def _choose(self, template: Object, chosen: str, role: str) -> str:
        """The name of the template's container that does the work."""
        listed = [each["name"] for each in template.get("spec", {}).get("containers", [])]
        name: str = chosen or (listed[0] if listed else role.lower())
        if listed and (name not in listed or (len(listed) > 1 and not chosen)):
            self._findings.refuse(
                f"Kubernetes.Storage.{role}Container",
                f"must name a container of {role}PodTemplate: {', '.join(map(quoted, listed))}.",
            )
        return name


def launch_directory(index: int) -> str:
    """The place in the workspace that one executor sees as LAUNCH_DIRECTORY."""
    return f"{LAUNCH_DIRECTORY}/{index}"


def _without_role(container: str) -> Object:
    """On EKS, the service account's IAM role would otherwise reach every container."""
    return {"metadata": {"annotations": {"eks.amazonaws.com/skip-containers": container}}}


def _place(pod: Object, key: str, name: str, defaults: Object, required: Object) -> Object:
    """Put a container in the Pod, built on the template's container of that name."""
    listed = pod["spec"].get(key, [])
    given = next((each for each in listed if each["name"] == name), {"name": name})
    container = merged(defaults, given, required)
    container |= {"command": required["command"], "args": required["args"]}
    pod["spec"][key] = [container, *(each for each in listed if each is not given)]
    return container
