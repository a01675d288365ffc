"""A task lands where it asks to: here, on the second node, which alone has what it asks for."""

import json

from tesferry.v1.task_pb2 import State
from tests.k8s.harness import SECOND_NODE, TOLERATES_SECOND_NODE, eventually
from tests.k8s.lab import assert_complete, pod_local_config, shell, stdouts, task

_NODE_NAME = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
KNOWS_ITS_NODE = {"containers": [{"name": "executor", "env": [_NODE_NAME]}]}
ON_EITHER_NODE = {"spec": KNOWS_ITS_NODE | TOLERATES_SECOND_NODE}


def where(name, **fields):
    return task(name, shell("printf $NODE"), **fields)


def assert_ran_on_second_node(ended):
    assert_complete(ended)
    assert (stdouts(ended), ended.logs[0].system_logs) == ([SECOND_NODE], [])


def label_second_node(lab, label):
    lab.cluster.add_node()
    lab.cluster.kubectl("label", "--overwrite", "node", SECOND_NODE, label)


def test_tasks_wait_for_a_gpu_and_take_turns_on_the_node_that_has_one(lab):
    lab.cluster.add_node()
    document = pod_local_config(ExecutorPodTemplate=ON_EITHER_NODE)
    lab.submit(
        where("gpu-parameter", resources={"backend_parameters": {"gpu_count": "1"}}), document
    )
    lab.submit(where("gpu-tag", tags={"gpu_count": "1"}), document)
    for name in ("gpu-parameter", "gpu-tag"):
        status = lab.reach(name, lambda status: "Insufficient nvidia.com/gpu" in status.detail)
        assert status.state == State.QUEUED
    capacity = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "1"}}})
    lab.cluster.kubectl("patch", "node", SECOND_NODE, "--subresource=status", "--patch", capacity)
    for name in ("gpu-parameter", "gpu-tag"):
        assert_ran_on_second_node(lab.finish(name))


def test_a_task_waits_for_a_node_in_one_of_its_zones(lab):
    submitted = where("zoned", resources={"zones": ["north-1a", "north-1b"]})
    lab.submit(submitted, pod_local_config(ExecutorPodTemplate=ON_EITHER_NODE))
    eventually(lambda: "node affinity" in lab.client.status("zoned").detail)
    label_second_node(lab, "topology.kubernetes.io/zone=north-1b")
    assert_ran_on_second_node(lab.finish("zoned"))


def test_a_preemptible_task_with_a_profile_gets_the_operators_selector_and_template(lab):
    label_second_node(lab, "capacity=spot")
    tolerations = TOLERATES_SECOND_NODE["tolerations"]
    document = pod_local_config(
        Preemptible={"NodeSelector": {"capacity": "spot"}, "Tolerations": tolerations},
        Profiles=[{"Name": "aware", "PodTemplate": {"spec": KNOWS_ITS_NODE}}],
    )
    submitted = where("spot", resources={"preemptible": True}, tags={"profile": "aware"})
    assert_ran_on_second_node(lab.run(submitted, document))
