"""The single layout's one Pod as plain data, and the tasks that it cannot express."""

import json
import re

import pytest

from tesferry import InvalidError
from tesferry.config import parse_config
from tesferry_kube.single_pod import executors_token
from tesferry_planner.drivers.kubernetes.submissions import prepare
from tests.planner_cluster.test_manifests import document, objects_of
from tests.support.services import config_of, settings_of, task_of

TWO = [{"image": "busybox", "command": ["true"]}] * 2
AZURE_PROXY = "azure.workload.identity/inject-proxy-sidecar"
TOKEN = {"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
MOUNT = {"name": "token", "mountPath": "/token"}


def single(storage=None, **kubernetes):
    return document(storage, Layout="single", **kubernetes)


def with_workspace(source, layout="single"):
    storage = {"volumeClaimTemplates": [], "volumes": [{"name": "workspace", **source}]}
    return document(storage, Layout=layout)


def pod_of(config, **fields):
    return objects_of(config, **fields)["Job", "worker-task-1"]["spec"]["template"]


def containers_of(pod):
    return {
        each["name"]: each for each in pod["spec"]["initContainers"] + pod["spec"]["containers"]
    }


def test_the_tasks_resources_are_requested_once_and_each_executor_has_the_limit():
    pod = pod_of(single(), executors=TWO, resources={"cpu_cores": 16, "ram_gb": 2})
    containers = containers_of(pod)
    assert list(containers) == ["transfer", "stage", "worker", "executor-0", "executor-1"]
    assert [containers[f"executor-{n}"]["resources"] for n in (0, 1)] == [
        {"requests": {"cpu": "16", "memory": "2048Mi"}, "limits": {"memory": "2048Mi"}},
        {"requests": {"cpu": "0", "memory": "0"}, "limits": {"memory": "2048Mi"}},
    ]


def test_only_the_sidecar_gets_the_cloud_role_and_an_executor_only_its_own_mounts():
    template = {
        "spec": {"initContainers": [{"name": "set-up"}], "securityContext": {"runAsUser": 7}}
    }
    pod = pod_of(single(WorkerPodTemplate=template), executors=TWO, volumes=["/v"])
    containers = containers_of(pod)
    skipped = pod["metadata"]["annotations"]["eks.amazonaws.com/skip-containers"]
    assert set(skipped.split(",")) == containers.keys() - {"transfer"}
    assert (pod["spec"]["serviceAccountName"], pod["spec"]["automountServiceAccountToken"]) == (
        "task",
        False,
    )
    assert "runAsUser" not in pod["spec"]["securityContext"]
    assert containers["executor-1"]["volumeMounts"] == [
        {"name": "workspace", "mountPath": "/tmp", "subPath": "task-1/.tesferry/own/1/tmp"},
        {"name": "workspace", "mountPath": "/v", "subPath": "task-1/v"},
        {"name": "tesferry-launch", "mountPath": "/.tesferry", "subPath": "1"},
        {"name": "tesferry-shm-1", "mountPath": "/dev/shm"},
        {"name": "tesferry-launch", "mountPath": "/etc/hosts", "subPath": "1/hosts"},
        {"name": "tesferry-launch", "mountPath": "/etc/resolv.conf", "subPath": "1/resolv.conf"},
    ]


def test_a_token_is_found_in_any_executor_and_allowed_in_the_sidecar():
    spec = {"volumes": [TOKEN], "initContainers": [{"name": "transfer", "volumeMounts": [MOUNT]}]}
    pod = pod_of(single(WorkerPodTemplate={"spec": spec}), executors=TWO)
    assert executors_token(pod) == ""
    containers_of(pod)["executor-1"]["volumeMounts"].append(MOUNT)
    assert executors_token(pod) == "token"


def test_the_pod_holds_the_sidecars_config_but_no_key_and_none_of_the_tasks_text():
    store = {"Endpoint": "https://s3.example.org", "Key": "CANARY", "Secret": "CANARY"}
    executors = [{"image": "i", "command": ["CANARY"], "env": {"A": "CANARY"}}]
    pod = pod_of(single() | {"GenericS3": [store]}, executors=executors)
    assert "CANARY" not in json.dumps(pod)
    frozen = parse_config(pod["metadata"]["annotations"]["tesferry/transfer-config"].encode())
    assert frozen.generic_s3[0].endpoint == "https://s3.example.org"


@pytest.mark.parametrize(
    ("source", "disk_gb", "requested"),
    [({}, 2.5, "3Gi"), ({"sizeLimit": "9Gi"}, 0, None), ({"medium": "Memory"}, 1, None)],
)
def test_disk_gb_is_a_minimum_for_an_empty_dir(source, disk_gb, requested):
    pod = pod_of(with_workspace({"emptyDir": source}), resources={"disk_gb": disk_gb})
    assert {"name": "workspace", "emptyDir": source} in pod["spec"]["volumes"]
    requests = containers_of(pod)["worker"]["resources"]["requests"]
    assert requests.get("ephemeral-storage") == requested


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (with_workspace({"emptyDir": {}}, "split"), "Set Kubernetes.Layout to single"),
        (with_workspace({"emptyDir": {}, "ephemeral": {}}), "has emptyDir and ephemeral"),
        (single({"volumes": [{"name": "other", "emptyDir": {}}]}), "only WorkspaceVolume may be"),
    ],
)
def test_a_volume_of_the_pods_serves_only_as_a_single_pods_workspace(config, complaint):
    with pytest.raises(InvalidError, match=re.escape(complaint)):
        objects_of(config)


def executor_template(**spec):
    return {"ExecutorPodTemplate": {"spec": spec}}


@pytest.mark.parametrize(
    ("kubernetes", "fields", "reason"),
    [
        ({}, {"tags": {"gpu_count": "1"}}, "each need nvidia.com/gpu"),
        ({}, {"volumes": [f"/v{n}" for n in range(501)]}, "would need 1002 mounts"),
        (executor_template(initContainers=[{"name": "a"}]), {}, "containers besides"),
        (executor_template(serviceAccountName="own"), {}, "a service account of its own"),
        ({"WorkerPodTemplate": {"spec": {"shareProcessNamespace": True}}}, {}, "shareProcess"),
        (
            executor_template(volumes=[{"name": "a", "emptyDir": {}}])
            | {"WorkerPodTemplate": {"spec": {"volumes": [{"name": "a", "secret": {}}]}}},
            {},
            'a different volume "a"',
        ),
        ({"Sidecar": {"NodeRole": True}}, {}, "NodeRole is set"),
        ({"WorkerPodTemplate": {"spec": {"hostNetwork": True}}}, {}, "sets hostNetwork"),
        ({"WorkerPodTemplate": {"spec": {"hostIPC": True}}}, {}, "sets hostIPC"),
        ({"WorkerPodTemplate": {"metadata": {"annotations": {AZURE_PROXY: ""}}}}, {}, AZURE_PROXY),
        (
            executor_template(volumes=[TOKEN], containers=[{"name": "e", "volumeMounts": [MOUNT]}]),
            {},
            'mount the token volume "token"',
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_task_that_one_pod_cannot_express_runs_split_or_is_refused(kubernetes, fields, reason):
    config = single(**kubernetes)
    assert ("Pod", "executor1-task-1") in objects_of(config, executors=TWO, **fields)
    warning = prepare(
        task_of(executors=TWO, **fields), settings_of(config_of(config))
    ).plan.warnings[0]
    assert "run in Pods of their own" in warning
    assert reason in warning

    config = with_workspace({"emptyDir": {}})
    config["Kubernetes"] |= kubernetes
    with pytest.raises(InvalidError, match=re.escape(reason)):
        objects_of(config, executors=TWO, **fields)


def test_kueues_label_in_the_template_is_on_the_job_too():
    labels = {"kueue.x-k8s.io/queue-name": "batch", "team": "a"}
    config = single(WorkerPodTemplate={"metadata": {"labels": labels}})
    on_job = objects_of(config)["Job", "worker-task-1"]["metadata"]["labels"]
    assert (on_job["kueue.x-k8s.io/queue-name"], "team" in on_job) == ("batch", False)


def test_1500_inputs_in_one_directory_fit_one_pod():
    inputs = [{"path": f"/in/{number}", "url": f"s3://lab/{number}"} for number in range(1500)]
    executor = containers_of(pod_of(single(), inputs=inputs))["executor-0"]
    assert "/in" in [mount["mountPath"] for mount in executor["volumeMounts"]]


@pytest.mark.parametrize(("most", "limits"), [({}, {}), ({"RamGb": 8}, {"memory": "8192Mi"})])
def test_a_minimum_of_memory_is_only_reserved_and_cores_may_be_fractional(most, limits):
    config = single() | {"Executors": {"Max": most}}
    pod = pod_of(config, tags={"CWLDocumentId": "a"}, resources={"cpu_cores": 0.25, "ram_gb": 2})
    resources = containers_of(pod)["executor-0"]["resources"]
    assert resources == {"requests": {"cpu": "250m", "memory": "2048Mi"}, "limits": limits}


def test_the_operators_limit_on_memory_reserves_none_and_bounds_shared_memory():
    pod = pod_of(single() | {"Executors": {"Max": {"RamGb": 8}}})
    resources = containers_of(pod)["executor-0"]["resources"]
    assert resources == {"requests": {"memory": "0"}, "limits": {"memory": "8192Mi"}}
    shm = {"name": "tesferry-shm-0", "emptyDir": {"medium": "Memory", "sizeLimit": "8192Mi"}}
    assert shm in pod["spec"]["volumes"]


@pytest.mark.parametrize(
    ("workdir", "inputs", "saved"),
    [
        ("/work", ["/data/a", "/data/b/c", "/top", "/$(A)/a"], ["/$$(A)", "/data", "/work"]),
        ("/usr/src/app", ["/etc/a", "/usr/lib/a/b", "/opt/conda/a/b", "/opt/a"], ["/usr/src/app"]),
        ("/v/work", ["/v/in/a", "/tmp/in/a", "/site/in/a"], []),
        ("/usr", [f"/in/{number}/a" for number in range(40)], ["/in"]),
        ("/", [f"/in/{number}" for number in range(1500)], ["/in"]),
    ],
)
def test_directories_are_opened_unless_they_hold_software_or_are_mounted(workdir, inputs, saved):
    site = {"name": "site", "mountPath": "/site"}
    config = single(**executor_template(containers=[{"name": "e", "volumeMounts": [site]}]))
    containers = containers_of(
        pod_of(
            config,
            executors=[TWO[0] | {"workdir": workdir}],
            inputs=[{"path": path, "content": "x"} for path in inputs],
            volumes=["/v"],
        )
    )
    assert containers.get("image-0", {"args": ["save"]})["args"] == ["save", *saved]
    mounted = {each["mountPath"] for each in containers["executor-0"]["volumeMounts"]}
    assert {path.replace("$$", "$") for path in saved} <= mounted
