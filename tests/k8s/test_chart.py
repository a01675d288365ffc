"""The deployment page's commands, and then the rest of that release's life, in order."""

import os
import re
import shutil
import subprocess

import pytest
import yaml

from tests.engines.install import conda_environment
from tests.k8s.harness import BUSYBOX, HERE, HOME, K8S, NON_ROOT, eventually
from tests.support.manual import page
from tests.support.tes import Tes

SERVICES, TASKS, REGISTRY = "tes", "tes-tasks", "registry.test"
# There is no registry, and the harness has built the Dockerfile's target already.
DOCKER = f"""#!/bin/sh
test "$1 $2 $3 $4 $6 $7" = "build --target tesferry --tag --push ." &&
  ctr --namespace k8s.io images tag docker.io/library/{NON_ROOT} "$5"
"""
NO_METADATA = {"env": [{"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}]}


def import_stand_ins(cluster):
    """The page's two public images: a shell, and Cromwell on top of it."""
    root, cromwell = HOME / "state/stand-in", conda_environment("cromwell", "89")
    shutil.copytree(HOME / "state/busybox", root, symlinks=True)
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True))
    libc = os.path.dirname(next(each for each in libraries if "/libc." in each))
    libraries += [f"{libc}/lib{name}" for name in ("m.so.6", "dl.so.2", "pthread.so.0", "rt.so.1")]
    for path in ("/bin/bash", *libraries):
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    script = HERE / "cluster/cluster"
    subprocess.run([script, "image", "docker.io/library/ubuntu:24.04", root], check=True)

    left_out = shutil.ignore_patterns("jmods", "src.zip", "ct.sym", "man", "include", "legal")
    shutil.copytree(cromwell / "lib/jvm", root / "usr/lib/jvm", symlinks=True, ignore=left_out)
    for name in ("libz.so.1", "libstdc++.so.6", "libgcc_s.so.1"):
        shutil.copy(cromwell / "lib" / name, root / "usr/lib")
    (root / "app").mkdir()
    shutil.copy(cromwell / "share/cromwell/cromwell.jar", root / "app")
    quick = "-Xmx1g -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Duser.home=/tmp -Duser.name=root"
    (root / "bin/java").write_text(f'#!/bin/sh\nexec /usr/lib/jvm/bin/java {quick} "$@"\n')
    (root / "bin/java").chmod(0o755)
    subprocess.run([script, "image", "docker.io/broadinstitute/cromwell:89", root], check=True)
    shutil.rmtree(root)


class Release:
    def __init__(self, cluster, directory):
        self.cluster, self.directory = cluster, directory

    def helm(self, verb, *arguments):
        return self.cluster.run("helm", verb, "tesferry", *arguments, "-n", SERVICES).stdout

    def upgrade(self, values):
        changes = self.directory / "changes.yaml"
        changes.write_text(yaml.dump(values))
        self.helm("upgrade", K8S / "chart", "--reuse-values", "--values", changes, "--wait")

    def login(self, *flags):
        gateway = "exec", "-n", SERVICES, "deployment/tesferry-gateway", "--", "tesferry"
        config = "--config=/etc/tesferry/config/config.yaml"
        key = self.cluster.kubectl(*gateway, "keys", "create", "ada", config, *flags).stdout
        address = self.named("services", "tesferry-gateway")["spec"]["clusterIP"]
        return Tes(f"http://{address}:8000", key.strip())

    def named(self, plural, name, namespace=SERVICES):
        found = self.cluster.objects(plural, namespace=namespace)
        return next(each for each in found if each["metadata"]["name"] == name)

    @property
    def certificate(self):
        return self.named("secrets", "tesferry-client-tls", TASKS)["data"]["tls.crt"]

    @property
    def replicas(self):
        pods = self.cluster.objects("pods", "tesferry/service", SERVICES)
        return {pod["metadata"]["name"] for pod in pods}

    def await_renewal(self, certificate):
        eventually(lambda: self.certificate != certificate)
        self.cluster.kubectl("rollout", "status", "deployments", "-n", SERVICES, "--timeout=3m")

    def describe(self):
        for namespace in (SERVICES, TASKS):
            print(self.cluster.kubectl("get", "pods,pvc,events", "-n", namespace).stdout)
            for pod in self.cluster.objects("pods", namespace=namespace):
                if pod["status"]["phase"] != "Pending":
                    print(self.cluster.logs(pod, pod["spec"]["containers"][0]["name"])[-3000:])


@pytest.fixture(scope="module")
def installed(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkout")
    import_stand_ins(cluster)
    cluster.apply(  # The default StorageClass has no provisioner.
        cluster.host_volume("tes-database", storageClassName="node"),
        cluster.host_volume("tes-shared", "ReadWriteMany", storageClassName="node"),
    )
    values = yaml.safe_load(page("deployment").blocks("values")[0].text)
    (directory / "values.yaml").write_text(yaml.dump(values | {"pod": NO_METADATA}))
    (directory / "k8s").symlink_to(K8S)
    (directory / "docker").write_text(DOCKER)
    (directory / "docker").chmod(0o755)
    yield Release(cluster, directory)
    cluster.kubectl("delete", "namespaces", SERVICES, TASKS, "--ignore-not-found", "--wait=false")


@pytest.fixture
def release(installed):
    yield installed
    installed.describe()  # pytest shows it on a failure.


def test_the_pages_five_commands_run_a_cromwell_workflow(cluster, release):
    (commands,) = (block.text for block in page("deployment").blocks("sh"))
    without_files = re.sub(r"<<END\n.*?\nEND\n", "\n", commands, flags=re.DOTALL)
    lines = list(filter(None, without_files.replace("\\\n", "").splitlines()))
    assert (len(lines), re.search("[|;&]", without_files)) == (5, None)

    setting = f"cd {release.directory}; PATH=$PWD:$PATH REGISTRY={REGISTRY}\n"
    done = cluster.run("bash", "-euc", setting + commands.replace("--timeout 10m", "--timeout 4m"))
    assert "Warning" not in done.stderr
    assert "tesferry keys create" in done.stdout  # The chart's notes.
    log = cluster.kubectl("logs", "--namespace", TASKS, "job/cromwell").stdout
    assert '"hello.greeting": "Hello from TES"' in log


def test_helm_test_checks_the_cluster_and_runs_a_task(release):
    report = release.helm("test", "--logs")
    for check in ("RBAC", "admission", "certificate", "readiness", "task"):
        assert f"ok    {check}" in report
    assert "0 warned, 0 failed, 0 not checked" in report


def test_a_task_outlives_an_upgrade_that_renews_certificates_and_a_rollback(cluster, release):
    tes = release.login()
    script = "until [ -e /tmp/go ]; do sleep 1; done; echo done"
    output = {"path": "/out/log", "url": "file:///shared/outlived"}
    executor = {"image": BUSYBOX, "command": ["sh", "-c", script], "stdout": "/out/log"}
    task_id = tes.create(executors=[executor], outputs=[output])
    tes.wait(task_id, ["RUNNING"])
    (pod,) = cluster.objects("pods", f"tesferry/task={task_id}", TASKS)

    certificate, replicas = release.certificate, release.replicas
    release.upgrade({"certificates": {"generation": 2}})
    release.await_renewal(certificate)
    eventually(lambda: not replicas & release.replicas)
    assert tes.state(task_id) == "RUNNING"

    certificate = release.certificate
    release.helm("rollback", "--wait")
    release.await_renewal(certificate)
    go = "--container=executor-0", "--", "touch", "/tmp/go"
    cluster.kubectl("exec", "-n", TASKS, pod["metadata"]["name"], *go)
    eventually(lambda: tes.state(task_id) != "RUNNING")
    ended = tes.get(task_id)
    assert (ended["state"], len(ended["logs"])) == ("COMPLETE", 1), ended
    assert (cluster.disk / "tes-shared/outlived").read_text() == "done\n"


def test_an_uninstall_leaves_the_data_and_no_key_or_right(cluster, release):
    release.helm("uninstall", "--wait")
    kinds = "deployments,cronjobs,jobs,services,secrets,configmaps,pvc,roles,clusterroles"
    left = cluster.kubectl(
        "get", kinds, "-A", "--selector=app.kubernetes.io/instance=tesferry", "--output=name"
    )
    assert sorted(left.stdout.split()) == [
        "persistentvolumeclaim/shared",
        "persistentvolumeclaim/tesferry-gateway-database",
    ]
    assert cluster.objects("secrets", namespace=SERVICES) == []
