import shutil
import subprocess

import pytest

from tests.support.commands import IMAGE, Tesferry

PODMAN_SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
netns = "none"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "{directory}/tmp"
"""
PODMAN_STORAGE = """
[storage]
driver = "vfs"
graphroot = "{directory}/graph"
runroot = "{directory}/run"
"""
NO_REGISTRIES = """
[[registry]]
location = "localhost"
blocked = true
"""


@pytest.fixture
def tesferry(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-docker")
    return Tesferry(tmp_path)


@pytest.fixture(scope="session")
def podman_environment(tmp_path_factory):
    """A private podman store with one image: busybox, a non-root user and a failing entrypoint."""
    directory = tmp_path_factory.mktemp("pod")
    environment = {}
    for name, text in {
        "CONTAINERS_CONF": PODMAN_SETTINGS,
        "CONTAINERS_STORAGE_CONF": PODMAN_STORAGE,
        "CONTAINERS_REGISTRIES_CONF": NO_REGISTRIES,
    }.items():
        (directory / name).write_text(text.format(directory=directory))
        environment[name] = str(directory / name)

    root = directory / "image"
    for path in ("bin", "data", "tmp"):
        (root / path).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "data/from-image.txt").write_text("image\n")
    shutil.copy(shutil.which("busybox"), root / "bin")
    for tool in subprocess.check_output(["busybox", "--list"], text=True).split():
        if tool != "busybox":
            (root / "bin" / tool).symlink_to("busybox")
    subprocess.run(["tar", "-C", root, "-cf", directory / "image.tar", "."], check=True)
    changes = ["--change=USER=4321", '--change=ENTRYPOINT=["false"]', "--change=ENV=PATH=/bin"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        subprocess.run(
            ["podman", "import", "-q", *changes, directory / "image.tar", IMAGE], check=True
        )
    return environment


@pytest.fixture
def podman(podman_environment, monkeypatch):
    for name, value in podman_environment.items():
        monkeypatch.setenv(name, value)
    yield
    assert subprocess.check_output(["podman", "ps", "--all", "--quiet"]) == b""


REAL = [pytest.param(name, marks=pytest.mark.real) for name in ("sandbox", "container")]


def chosen_runtime(request):
    if request.param == "container":
        request.getfixturevalue("podman")
    return request.param


runtime = pytest.fixture(chosen_runtime, name="runtime", params=["process", *REAL])
isolating = pytest.fixture(chosen_runtime, name="isolating", params=REAL)
