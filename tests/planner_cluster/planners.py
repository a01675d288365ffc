"""Planners on the in-process API server, and a worker's writes made by hand."""

from contextlib import contextmanager

from tesferry.v1.planner_pb2 import Phase
from tesferry.v1.task_pb2 import State
from tesferry_kube.records import Record
from tesferry_planner.service import PlannerService
from tests.support import kubelet
from tests.support.kube import eventually
from tests.support.services import client_of, config_of

POD_LOCAL = {"WorkspaceVolume": "work", "volumes": [{"name": "work", "emptyDir": {}}]}
OWN_CLAIM = {
    "WorkspaceVolume": "work",
    "volumeClaimTemplates": [
        {"metadata": {"name": "work"}, "spec": {"accessModes": ["ReadWriteOnce"]}}
    ],
}
SPLIT = {"Layout": "split", "Storage": OWN_CLAIM}


def document(**kubernetes):
    section = {"JobsNamespace": "tasks", "WorkerImage": "tesferry", "SweepInterval": "0.1s"}
    return {"Kubernetes": section | {"Layout": "single", "Storage": POD_LOCAL} | kubernetes}


@contextmanager
def planner(*, embedded=False, **kubernetes):
    service = PlannerService(config_of(document(**kubernetes)))
    if not embedded:
        service.start_sweeping()
    with client_of(service) as client:
        yield client


def start_worker(kube, api, task_id, phase=Phase.PHASE_EXECUTING, *, has_workspace=False):
    """Returns the name of a running worker Pod that has claimed the task."""
    pod = kubelet.run_pod(kube, kubelet.create_pod(kube, f"worker-{task_id}"))

    def claim(head):
        head.worker, head.has_workspace = pod, has_workspace
        head.status.state, head.status.phase = State.RUNNING, phase
        head.executors_begun = int(phase >= Phase.PHASE_EXECUTING)

    Record.require(api, task_id).update(claim)
    return pod


def shows(client, task_id, text):
    return eventually(lambda: text in (status := client.status(task_id)).detail and status)


def ending(client, task_id):
    ended = client.wait(task_id)
    return State.Name(ended.state), "\n".join(ended.logs[-1].system_logs)


def leftovers(kube):
    kinds = ("ConfigMap", "Secret", "Job", "Pod", "PersistentVolumeClaim")
    return [each["metadata"]["name"] for kind in kinds for each in kube.objects(kind)]
