"""Without a cluster. tests/k8s has the checks of claims and RBAC on a real one."""

import json

import pytest

from tests.doctor.checkups import examine, failed
from tests.support.commands import storage
from tests.support.processes import free_port
from tests.support.proxy import answer, fault_proxy

CONFIG = {"Kubernetes": storage() | {"JobsNamespace": "tasks", "WorkerImage": "tesferry"}}


@pytest.fixture
def use_server(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))

    def use_server(server):
        kubeconfig = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))

    return use_server


def test_a_cluster_that_is_absent_or_unreachable_is_not_checked(use_server):
    absent = examine(CONFIG)["claims and RBAC"]
    assert (absent.status, "no Kubernetes cluster" in absent.text) == ("skip", True)
    use_server(server := f"http://127.0.0.1:{free_port()}")
    unreachable = examine(CONFIG)["claims and RBAC"]
    assert (unreachable.status, server in unreachable.text) == ("skip", True)


def test_a_cluster_that_refuses_this_identity_fails(use_server):
    with fault_proxy("http://127.0.0.1:1", lambda request: answer(401)) as proxy:
        use_server(proxy.endpoint)
        assert failed(examine(CONFIG)) == ["RBAC"]
