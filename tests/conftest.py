import gc
import os

import pytest
import structlog
from hypothesis import settings

from tests.support.clouds import azurite_server, gcs_server
from tests.support.mounts import rclone_mount
from tests.support.s3 import minio_server, moto_server
from tests.support.tes import end_workers

pytest.register_assert_rewrite("tests.drivers.behaviours", "tests.drivers.platform")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

AMBIENT = (
    "AWS_",
    "AZURE_",
    "TESK_",
    "FILER_",
    "TESFERRY_",
    "HOST_BASE_PATH",
    "CONTAINER_BASE_PATH",
    "NETRC",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is collected lives to the end, and scanning it for garbage is a fifth of the work."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A skipped test fails, so that a missing server cannot go unnoticed."""
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path_factory):
    """No test sees the credentials, proxies or home directory of whoever runs it."""
    for name in list(os.environ):
        if name.startswith(AMBIENT) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # A bucket that a test forgot to configure leads to a closed loopback port, not to AWS.
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("TERM", "xterm")  # A dumb terminal gets no progress bars.
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    yield
    end_workers()
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def moto():
    with moto_server() as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs_emulator():
    with gcs_server() as server:
        yield server


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with azurite_server(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(params=["moto", pytest.param("minio", marks=pytest.mark.real)])
def s3(request):
    """Runs a test against moto in `make test`, and against MinIO in `make test-real`."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()


@pytest.fixture
def late_mount(minio, tmp_path):
    """A MinIO bucket, and an rclone mount of its `results/` that exports two seconds late."""
    bucket = minio.new_bucket()
    with rclone_mount(bucket, "results", tmp_path / "late-mount", delay="2s") as directory:
        yield bucket, directory
