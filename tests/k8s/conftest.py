"""One cluster for all tests. A task mostly waits, so the tests that take `lab` run side by side."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tesferry_kube.api import Api
from tests.engines.wdl import Cromwell
from tests.k8s.harness import HERE, TASKS, manifest, running_cluster
from tests.k8s.lab import open_lab

_AT_ONCE = 9
# After this, a test that hangs fails alone, and the others report their own outcomes.
_SECONDS_FOR_ALL = 1200
_SLOW = ("test_placement.py", "test_queueing.py")
_started = {}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that have the cluster to themselves go first, and then the slowest."""
    for item in items:
        if item.path.parent == HERE:
            item.add_marker(pytest.mark.k8s)
            item.add_marker(pytest.mark.timeout(1800))
    items.sort(key=lambda item: (_overlaps(item), _overlaps(item) and item.path.name not in _SLOW))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The first such test runs them all, and each then reports its own outcome."""
    if not _overlaps(pyfuncitem):
        return None
    if not _started:
        shared, pool = pyfuncitem.funcargs["lab"], pyfuncitem.funcargs["pool"]
        for item in filter(_overlaps, pyfuncitem.session.items):
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            _started[item] = pool.submit(item.obj, lab=shared, **parameters)
        # Between tests pytest changes os.environ, which breaks a thread that is reading it.
        wait(_started.values(), _SECONDS_FOR_ALL)
    _started[pyfuncitem].result(timeout=0)
    return True


def _overlaps(item):
    return item.path.parent == HERE and "lab" in item.fixturenames


@pytest.fixture(scope="session")
def cluster(request):
    if any(item.path.name == "test_chart.py" for item in request.session.items):
        Cromwell()  # It installs itself, which it could not do from the cluster's network.
    with running_cluster() as cluster:
        if any(item.path.name == "test_deployment.py" for item in request.session.items):
            cluster.first_warnings = cluster.deploy(".")
        default = manifest("StorageClass", "node", "storage.k8s.io/v1")
        default["metadata"]["annotations"] = {"storageclass.kubernetes.io/is-default-class": "true"}
        cluster.apply(default | {"provisioner": "kubernetes.io/no-provisioner"})
        yield cluster


@pytest.fixture(scope="session")
def pool(cluster):
    pool = ThreadPoolExecutor(_AT_ONCE)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture(scope="session")
def lab(cluster, pool):
    with open_lab(cluster) as lab:
        Api(TASKS).close()  # The client writes its CA file on first use, and without a lock.
        yield lab
