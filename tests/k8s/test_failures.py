"""Cancels, lost Pods and Pods that never start: each ends its task, and nothing is left."""

import threading

import pytest

from tesferry import ClusterError
from tesferry.v1.task_pb2 import State
from tests.k8s.harness import BUSYBOX, TASKS, eventually
from tests.k8s.lab import assert_complete, ending, local_config, publishing, shell, task, web_server

SLEEP = shell("trap 'exit 0' TERM; echo started; touch /v/ready; sleep 1000 & wait")
# Long enough for a worker to start on a busy machine.
IMPATIENT = {"StartTimeout": "90s"}


def worker_template(**spec):
    return {"spec": local_config()["Kubernetes"]["WorkerPodTemplate"]["spec"] | spec}


def start_sleeping(lab, task_id, *later, document=None):
    """The executor's Pod. A container counts as running before its shell has done anything."""
    lab.submit(task(task_id, SLEEP, *later, volumes=["/v"]), document)
    pod = lab.reach_executor(task_id)
    eventually((lab.folder(task_id) / "v/ready").exists)
    return pod


@pytest.mark.parametrize(
    ("task_id", "executor", "fields", "kubernetes", "causes"),
    [
        (
            "no-image",
            shell("true", "localhost/absent:1"),
            {},
            {},
            ["executors[0]", "localhost/absent:1"],
        ),
        ("no-node", shell("true"), {"resources": {"cpu_cores": 999}}, {}, ["Insufficient cpu"]),
        (
            "no-worker-image",
            shell("true"),
            {},
            {"WorkerImage": "localhost/absent:1"},
            ["worker could not start", "localhost/absent:1"],
        ),
        (
            "no-worker-node",
            shell("true"),
            {},
            {"WorkerPodTemplate": worker_template(nodeSelector={"a": "b"})},
            ["Unschedulable"],
        ),
        (
            "no-account",
            shell("true"),
            {},
            {"WorkerPodTemplate": worker_template(serviceAccountName="absent")},
            ["FailedCreate", '"absent"'],
        ),
        (
            "no-secret",
            shell("true"),
            {},
            {"ClientTLSSecret": "absent"},
            ["FailedMount", '"absent"'],
        ),
    ],
    ids=["image", "node", "worker-image", "worker-node", "account", "secret"],
)
def test_a_pod_that_cannot_start_ends_the_task_with_the_cause(
    lab, task_id, executor, fields, kubernetes, causes
):
    ended = lab.run(task(task_id, executor, **fields), local_config(**IMPATIENT, **kubernetes))
    state, logs = ending(ended)
    assert state == "SYSTEM_ERROR"
    assert all(cause in logs for cause in causes), logs


def test_an_executor_that_runs_out_of_memory_says_so(lab):
    hog = {"image": BUSYBOX, "command": ["dd", "if=/dev/zero", "of=/dev/null", "bs=500M"]}
    ended = lab.run(task("hog", hog, resources={"ram_gb": 0.05}))
    state, logs = ending(ended)
    assert (state, ended.logs[0].logs[0].exit_code) == ("EXECUTOR_ERROR", 137)
    assert "OOMKilled" in logs


def test_an_evicted_executor_fails_the_task_even_if_it_exits_with_zero(lab):
    name = start_sleeping(lab, "evicted")["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    lab.cluster.request("POST", f"/api/v1/namespaces/{TASKS}/pods/{name}/eviction", json=eviction)
    ended = lab.finish("evicted")
    state, logs = ending(ended)
    assert (state, ended.logs[0].logs[0].stdout) == ("SYSTEM_ERROR", "started\n")
    assert "EvictionByEvictionAPI" in logs


def test_an_executor_that_the_kubelet_stops_fails_the_task_even_if_it_exits_with_zero(lab):
    """As at a node's shutdown, the Pod is not deleted, and shows the cause only after its end."""
    name = start_sleeping(lab, "past-deadline")["metadata"]["name"]
    deadline = '--patch={"spec": {"activeDeadlineSeconds": 1}}'
    lab.cluster.kubectl("patch", "pod", name, "--namespace", TASKS, deadline)
    state, logs = ending(lab.finish("past-deadline"))
    assert state == "SYSTEM_ERROR"
    assert "DeadlineExceeded" in logs


def test_a_sidecar_that_keeps_crashing_ends_the_task_with_its_complaint(lab):
    lab.cluster.add_secret("mistyped-keys", {"config.yaml": "GenericS3: [{Secrit: x}]"})
    document = local_config(Sidecar={"KeysSecret": "mistyped-keys"}, **IMPATIENT)
    state, logs = ending(lab.run(task("no-sidecar"), document))
    assert state == "SYSTEM_ERROR"
    assert "Did you mean Secret?" in logs


def test_a_worker_lost_while_staging_is_replaced_and_stages_again(lab):
    asked, is_deleted = threading.Event(), threading.Event()

    def answer(headers):
        asked.set()
        is_deleted.wait()
        return b"slow"

    with web_server(answer) as host:
        inputs = [{"path": "/in/f", "url": f"http://{host}/f"}]
        lab.submit(task("restaged", shell("ls -A /in; cat /in/f"), inputs=inputs, volumes=["/in"]))
        eventually(asked.is_set)
        lab.lose_worker("restaged")
        is_deleted.set()
        ended = lab.finish("restaged")
    assert_complete(ended)
    assert [log.stdout for log in ended.logs[0].logs] == ["f\nslow"]


def test_a_single_pod_lost_during_an_executor_ends_the_task_and_the_executor(lab):
    start_sleeping(lab, "lost", document=local_config(Layout="single"))
    lab.cluster.delete(lab.pod("lost", "worker"))
    state, logs = ending(lab.finish("lost"))
    assert state == "SYSTEM_ERROR"
    assert "worker was lost" in logs


def test_a_worker_lost_as_its_executor_ends_is_replaced_and_publishes(lab):
    script = "until [ -e /out/go ]; do sleep 0.2; done; echo ran >> /out/runs"
    output = {"path": "/out/runs", "url": lab.bucket.url("handed-over")}
    lab.submit(task("handed-over", shell(script), outputs=[output]))
    lab.reach_executor("handed-over")
    lab.cluster.delete(lab.pod("handed-over", "worker"))
    (lab.folder("handed-over") / "out/go").touch()
    assert_complete(lab.finish("handed-over"))
    assert lab.bucket.get("handed-over") == b"ran\n"


def test_a_worker_lost_while_publishing_is_replaced_and_no_executor_runs_twice(lab):
    sizes, is_deleted = [], threading.Event()

    def answer(headers):
        sizes.append(headers["Content-Length"])
        is_deleted.wait()
        return b""

    with web_server(answer) as host:
        outputs = [{"path": "/out/runs", "url": f"http://{host}/runs"}]
        lab.submit(task("republished", shell("echo ran >> /out/runs"), outputs=outputs))
        eventually(lambda: sizes)
        lab.lose_worker("republished")
        is_deleted.set()
        ended = lab.finish("republished")
    assert_complete(ended)
    assert (len(sizes) > 1, set(sizes), len(ended.logs[0].outputs)) == (True, {"4"}, 1)


def test_a_worker_deleted_during_verification_is_replaced_and_the_task_completes(lab):
    lab.submit(publishing("replaced"))
    lab.reach_verification("replaced")
    lab.lose_worker("replaced")
    lab.cluster.export("replaced")
    ended = lab.finish("replaced")
    assert_complete(ended)
    assert "another took over" in ending(ended)[1]
    assert (len(ended.logs[0].logs), len(ended.logs[0].outputs)) == (1, 1)
    assert lab.bucket.get("results/replaced/runs") == b"ran\n"


def test_a_deleted_job_ends_its_task_and_the_sweep_removes_the_workspace(lab):
    start_sleeping(lab, "no-job")
    lab.cluster.kubectl("delete", "job", "worker-no-job", "--namespace", TASKS)
    eventually(
        lambda: not lab.folder("no-job").exists() and not lab.owned("no-job", ["jobs", "pods"])
    )
    state, logs = ending(lab.finish("no-job"))
    assert state == "SYSTEM_ERROR"
    assert "its Job was deleted" in logs


def test_cancel_stops_an_executor_and_keeps_its_log(lab):
    start_sleeping(lab, "stopped", shell("echo never"))
    assert lab.client.cancel("stopped").state == State.CANCELING
    assert lab.client.wait("stopped").state == State.CANCELED
    assert not lab.cluster.objects("pods", "tesferry/task=stopped,tesferry/role=executor")
    assert [log.stdout for log in lab.finish("stopped").logs[0].logs] == ["started\n"]


def test_cancel_ends_verification(lab):
    lab.submit(publishing("unverified"))
    lab.reach_verification("unverified")
    lab.client.cancel("unverified")
    ended = lab.client.wait("unverified")
    assert (ended.state, len(ended.logs[0].outputs)) == (State.CANCELED, 0)
    with pytest.raises(ClusterError, match="keeps no workspace"):
        lab.client.republish("unverified")
    eventually(lambda: not lab.folder("unverified").exists())
    lab.finish("unverified")


def test_cancel_ends_a_task_whose_worker_has_not_started(lab):
    document = local_config(WorkerPodTemplate=worker_template(nodeSelector={"a": "b"}))
    lab.submit(task("queued"), document)
    lab.reach("queued", lambda status: "Unschedulable" in status.detail)
    assert lab.client.cancel("queued").state == State.CANCELED
    lab.finish("queued")


def test_a_task_that_failed_to_publish_keeps_its_workspace_as_long_as_its_record(lab):
    document = local_config()
    document["GenericS3"][0]["MountedWrite"]["Timeout"] = "1s"
    lab.submit(publishing("late"), document)
    assert ending(lab.client.wait("late"))[0] == "SYSTEM_ERROR"
    assert lab.client.status("late").keeps_workspace
    eventually(lambda: not lab.owned("late", ["jobs", "pods"]))
    assert (lab.folder("late") / "out/runs").read_text() == "ran\n"
    lab.finish("late")


def test_a_record_that_nobody_releases_goes_when_its_time_is_up(lab):
    lab.submit(task("forgotten"), local_config(RecordTTL="30s"))
    assert_complete(lab.client.wait("forgotten"))
    status = lab.client.status("forgotten")
    assert status.expire_time.seconds - status.end_time.seconds == 30
    eventually(lambda: not lab.owned("forgotten"))
    assert not lab.folder("forgotten").exists()
