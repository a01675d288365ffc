"""A record that workers and planners of several releases take turns to write."""

import json

import pytest

from tesferry.v1.planner_pb2 import Phase
from tesferry_kube.records import Record
from tests.planner_cluster.planners import planner
from tests.support.services import task_of

NAME = "task-task-1"


@pytest.fixture(autouse=True)
def submitted(kube):
    with planner(embedded=True) as client:
        client.submit(task_of())


def documents(kube):
    stored = kube.get("ConfigMap", NAME)
    texts = stored["data"]["head.json"], stored["metadata"]["annotations"]["tesferry/head"]
    return map(json.loads, texts)


def store(kube, data, annotation):
    metadata = {"annotations": {"tesferry/head": json.dumps(annotation)}}
    kube.patch("ConfigMap", NAME, {"data": {"head.json": json.dumps(data)}, "metadata": metadata})


def test_an_update_keeps_what_a_later_release_wrote(kube, api):
    def advance(head):
        head.status.detail = "advanced"
        head.trace.phases.add(phase=Phase.PHASE_EXECUTING)

    phases = [{"phase": "PHASE_STAGING", "future": 1}, {"phase": "PHASE_FUTURE"}]
    data, annotation = documents(kube)
    data["status"]["future"] = 2
    store(kube, data | {"future": 3}, annotation | {"trace": {"phases": phases}})

    Record.require(api, "task-1").update(advance)

    data, annotation = documents(kube)
    assert (data["status"]["detail"], data["status"]["future"], data["future"]) == (
        "advanced",
        2,
        3,
    )
    assert annotation["trace"]["phases"] == [*phases, {"phase": "PHASE_EXECUTING"}]


def test_a_replaced_item_takes_its_unknown_fields_with_it(kube, api):
    data, annotation = documents(kube)
    store(kube, data, annotation | {"trace": {"phases": [{"phase": "PHASE_STAGING", "future": 1}]}})

    Record.require(api, "task-1").update(
        lambda head: setattr(head.trace.phases[0], "phase", Phase.PHASE_EXECUTING)
    )

    _, annotation = documents(kube)
    assert annotation["trace"]["phases"] == [{"phase": "PHASE_EXECUTING"}]
