"""The deployment page's commands, and then the rest of that release's life, in order."""

import json
import re
import shutil
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import yaml

from tests.drivers.platform import BUSYBOX
from tests.engines.lab import WORKFLOWS
from tests.engines.wdl import Cromwell
from tests.k8s.harness import HERE, HOME, K8S, NODE, NON_ROOT, eventually
from tests.support.manual import page
from tests.support.postgres import postgres_server
from tests.support.tes import Tes

SERVICES, TASKS, REGISTRY = "tes", "tes-tasks", "registry.test"
UBUNTU, CROMWELL = "docker.io/library/ubuntu:24.04", "docker.io/broadinstitute/cromwell:89"
# There is no registry, and the harness has built the Dockerfile's target already.
DOCKER = f"""#!/bin/sh
test "$1 $2 $3 $4 $6 $7" = "build --target tesferry --tag --push ." &&
  ctr --namespace k8s.io images tag docker.io/library/{NON_ROOT} "$5"
"""
(COMMANDS,) = (
    block.text for block in page("kubernetes").blocks("sh") if "helm install" in block.text
)
HERE_DOCUMENT = re.compile(r"<<END\n(.*?)\nEND\n", re.DOTALL)
WIDTH = 20
LEADS = "tesferry_gateway_dispatching 1.0"


def import_stand_ins(cluster):
    """The page's two public images: a shell, and Cromwell on top of it."""
    root, cromwell = HOME / "state/stand-in", Cromwell().home
    java = cromwell / "lib/jvm"
    shutil.copytree(HOME / "state/busybox", root, symlinks=True)
    programs = "/bin/bash", java / "bin/java", java / "lib/server/libjvm.so"
    needed = subprocess.check_output(["ldd", *programs], text=True)
    for path in {"/bin/bash", *re.findall(r"\s(/(?:usr/)?lib\S+) \(", needed)}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    script = HERE / "cluster/cluster"
    subprocess.run([script, "image", UBUNTU, root], check=True)

    left_out = shutil.ignore_patterns("jmods", "src.zip", "ct.sym", "man", "include", "legal")
    shutil.copytree(java, root / "usr/lib/jvm", symlinks=True, ignore=left_out)
    (root / "app").mkdir()
    shutil.copy(cromwell / "share/cromwell/cromwell.jar", root / "app")
    quick = "-Xmx1g -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Duser.home=/tmp -Duser.name=root"
    (root / "bin/java").write_text(f'#!/bin/sh\nexec /usr/lib/jvm/bin/java {quick} "$@"\n')
    (root / "bin/java").chmod(0o755)
    subprocess.run([script, "image", CROMWELL, root], check=True)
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

    def tesferry(self, service, *arguments):
        command = "exec", "-n", SERVICES, f"deployment/tesferry-{service}", "--", "tesferry"
        return self.cluster.kubectl(*command, *arguments).stdout

    def login(self, name="ada", *flags):
        key = self.tesferry("gateway", "keys", "create", name, "--team=default", *flags)
        return Tes(self.cluster.await_gateway(SERVICES), key.strip())

    def named(self, plural, name, namespace=SERVICES):
        found = self.cluster.objects(plural, namespace=namespace)
        return next(each for each in found if each["metadata"]["name"] == name)

    @property
    def certificate(self):
        """The fingerprint of those that the verifier, which is the last, was restarted for."""
        path = f"/apis/apps/v1/namespaces/{SERVICES}/deployments/tesferry-verifier"
        metadata = self.cluster.request("GET", path).json()["metadata"]
        return metadata["annotations"]["tesferry/certificates"]

    @property
    def replicas(self):
        pods = self.cluster.objects("pods", "tesferry/service", SERVICES)
        return {pod["metadata"]["name"] for pod in pods}

    @property
    def gateways(self):
        return self.cluster.objects("pods", "tesferry/service=gateway", SERVICES)

    def await_renewal(self, certificate):
        eventually(lambda: self.certificate != certificate)
        self.cluster.kubectl("rollout", "status", "deployments", "-n", SERVICES, "--timeout=3m")
        self.cluster.await_gateway(SERVICES)

    def describe(self):
        for namespace in (SERVICES, TASKS):
            print(self.cluster.kubectl("get", "pods,pvc,events", "-n", namespace).stdout)
            for pod in self.cluster.objects("pods", namespace=namespace):
                with suppress(AssertionError):  # It has not started, or has gone meanwhile.
                    print(self.cluster.logs(pod, pod["spec"]["containers"][0]["name"])[-3000:])


@pytest.fixture(scope="module")
def installed(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkout")
    import_stand_ins(cluster)
    cluster.apply(  # The default StorageClass has no provisioner.
        cluster.host_volume("tes-database", storageClassName="node"),
        cluster.host_volume("tes-shared", "ReadWriteMany", storageClassName="node"),
    )
    values = yaml.safe_load(page("kubernetes").blocks("values")[0].text)
    values["config"] = {"Gateway": {"MaxActive": 10}}  # So that some of a scatter is queued.
    values["config"]["Teams"] = [{"Name": "lab-a"}]
    (directory / "values.yaml").write_text(yaml.dump(values))
    (directory / "k8s").symlink_to(K8S)
    (directory / "docker").write_text(DOCKER)
    (directory / "docker").chmod(0o755)
    yield Release(cluster, directory)
    namespaces = SERVICES, TASKS, f"{TASKS}-lab-a"
    cluster.kubectl("delete", "namespaces", *namespaces, "--ignore-not-found", "--wait=false")
    cluster.run("ctr", "--namespace=k8s.io", "images", "rm", CROMWELL)  # node2 would get a copy.


@pytest.fixture(scope="module")
def postgres(cluster):
    with postgres_server(host=NODE) as server:
        yield server


@pytest.fixture
def release(installed):
    yield installed
    installed.describe()  # pytest shows it on a failure.


def test_the_pages_five_commands_run_a_cromwell_workflow(cluster, release):
    without_files = HERE_DOCUMENT.sub("\n", COMMANDS)
    lines = list(filter(None, without_files.replace("\\\n", "").splitlines()))
    assert (len(lines), re.search("[|;&]", without_files)) == (5, None)

    setting = f"cd {release.directory}; PATH=$PWD:$PATH REGISTRY={REGISTRY}\n"
    done = cluster.run("bash", "-euc", setting + COMMANDS.replace("--timeout 10m", "--timeout 4m"))
    assert "Warning" not in done.stderr
    assert "tesferry keys create" in done.stdout  # The chart's notes.
    log = cluster.kubectl("logs", "--namespace", TASKS, "job/cromwell").stdout
    assert '"hello.greeting": "Hello from TES"' in log


def test_helm_test_checks_the_cluster_and_runs_a_task_for_each_team(release):
    report = release.helm("test", "--logs")
    for check in ("RBAC", "admission", "certificate", "readiness", "task"):
        assert f"ok    {check}" in report
    assert f'"{TASKS}-lab-a"' in report
    assert report.count("ok    task") == report.count("0 warned, 0 failed, 0 not checked") == 2
    assert "warn  network policy    it is not enforced" in report  # This cluster enforces none.


def test_a_misspelt_pod_template_is_refused_before_anything_changes(release):
    before = release.named("configmaps", "tesferry-config"), release.replicas
    template = {"spec": {"nodeSelecter": {"pool": "big"}}}
    with pytest.raises(AssertionError, match=r"error: Kubernetes.*nodeSelecter"):
        release.upgrade({"config": {"Kubernetes": {"WorkerPodTemplate": template}}})
    assert (release.named("configmaps", "tesferry-config"), release.replicas) == before
    roles = release.cluster.kubectl("get", "roles", "-n", SERVICES).stdout
    assert "check-config" not in roles


def test_a_task_outlives_an_upgrade_that_renews_certificates_and_a_rollback(cluster, release):
    tes = release.login()
    script = "until [ -e /tmp/go ]; do sleep 1; done; echo done"
    output = {"path": "/out/log", "url": "file:///shared/outlived"}
    executor = {"image": BUSYBOX, "command": ["sh", "-c", script], "stdout": "/out/log"}
    task_id = tes.create(executors=[executor], outputs=[output])
    tes.wait(task_id, ["RUNNING"])
    (pod,) = cluster.objects("pods", f"tesferry/task={task_id}", TASKS)

    for service in ("gateway", "planner", "verifier"):
        assert task_id in release.tesferry(service, "status")
        assert " 0 failed" in release.tesferry(service, "doctor")

    certificate, replicas = release.certificate, release.replicas
    gateways = {each["metadata"]["name"] for each in release.gateways}
    release.upgrade({"certificates": {"generation": 2}})
    release.await_renewal(certificate)
    eventually(lambda: replicas & release.replicas == gateways)
    assert tes.state(task_id) == "RUNNING"

    certificate = release.certificate
    release.helm("rollback", "1", "--wait")
    release.await_renewal(certificate)
    cluster.let_go(pod, "executor-0", "/tmp/go")
    eventually(lambda: tes.state(task_id) != "RUNNING")
    ended = tes.get(task_id)
    assert (ended["state"], len(ended["logs"])) == ("COMPLETE", 1), ended
    assert (cluster.disk / "tes-shared/outlived").read_text() == "done\n"


def start_scatter(cluster, key):
    """The page's Cromwell, with another workflow."""
    secret, job = yaml.safe_load_all(HERE_DOCUMENT.search(COMMANDS)[1].replace("$KEY", key))
    files, pod = secret["stringData"], job["spec"]["template"]["spec"]
    files["hello.wdl"] = (WORKFLOWS / "squares.wdl").read_text()
    files["inputs.json"] = json.dumps({"squares.width": WIDTH, "squares.image": "ubuntu:24.04"})
    files["cromwell.conf"] += f"\nsystem.job-rate-control {{ jobs = {WIDTH}, per = 1 second }}"
    pod["containers"][0]["command"] += ["--inputs", "/files/inputs.json"]
    job["metadata"]["name"] = "scatter"
    cluster.apply(secret, job, namespace=TASKS)


def test_a_scatter_under_a_quota_outlives_the_leading_gateway(cluster, release, postgres):
    cluster.add_secret("database", {"url": postgres.new_database()}, SERVICES)
    gateways = {"replicas": 2, "database": {"secret": "database"}}
    release.upgrade({"gateway": gateways, "tasks": {"quota": {"pods": 6}}})
    eventually(lambda: len(release.gateways) == 2)
    tes = release.login()

    def waits_for_quota():
        queued = [task["id"] for task in tes.list(state="QUEUED")["tasks"]]
        return any("quota" in tes.report(task_id)["summary"] for task_id in queued[::-1][:10])

    start_scatter(cluster, tes.key)
    eventually(lambda: len(tes.list()["tasks"]) == WIDTH and waits_for_quota())
    (leader,) = (pod for pod in release.gateways if LEADS in cluster.metrics(pod))
    assert "tesferry_gateway_tasks_queued 0.0" not in cluster.metrics(leader)
    cluster.kill_container(leader, "service")

    def ended_engine():
        (pod,) = cluster.objects("pods", "job-name=scatter", TASKS)
        return pod if pod["status"]["phase"] != "Running" else None

    log = cluster.logs(eventually(ended_engine, 900), "cromwell")
    assert f'"squares.total": {sum(number**2 for number in range(WIDTH))}' in log
    tasks = tes.list()["tasks"]
    assert Counter(task["state"] for task in tasks) == {"COMPLETE": WIDTH + 1}
    events = cluster.objects("events", namespace=TASKS)
    pods = [each["involvedObject"]["name"] for each in events if each["reason"] == "Scheduled"]
    assert [sum(task["id"] in name for name in pods) for task in tasks] == [1] * (WIDTH + 1)
    restarts = [pod["status"]["containerStatuses"][0]["restartCount"] for pod in release.gateways]
    assert sorted(restarts) == [0, 1]


def test_with_two_gateways_an_upgrade_fails_no_poll(cluster, release):
    tes, old = release.login("poller"), {each["metadata"]["name"] for each in release.gateways}
    config = {"Gateway": {"MaxActive": 11}, "GenericS3": [cluster.bucket.server.entry()]}
    statuses = Counter()
    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(release.upgrade, {"config": config, "nodeCache": "/run/node-cache"})
        while not upgrade.done() or old & release.replicas:
            statuses[tes.send("GET", "/tasks?page_size=1").status] += 1
            if upgrade.done():
                upgrade.result()
            time.sleep(0.1)
    assert list(statuses) == [200]


def test_the_node_cache_of_that_upgrade_gives_a_task_an_earlier_ones_output(cluster, release):
    def has_only_new_planners():
        planners = cluster.objects("pods", "tesferry/service=planner", SERVICES)
        return not any("deletionTimestamp" in pod["metadata"] for pod in planners)

    def run(script, **files):
        executor = {"image": BUSYBOX, "command": ["sh", "-c", script]}
        ended = tes.wait(tes.create(executors=[executor], **files))
        assert ended["state"] == "COMPLETE", ended
        return ended["logs"][0]

    eventually(has_only_new_planners)
    tes = release.login("cacher")
    file = {"url": cluster.bucket.server.new_bucket().url("cached"), "path": "/d/f"}
    run("head -c 10000000 /dev/urandom > /d/f", outputs=[file])
    assert run("test -s /d/f", inputs=[file])["metadata"]["cache_hits"] == "1"
    listing = "exec", "-n", TASKS, "daemonset/node-cache", "--", "tesferry", "cache"
    assert file["url"] in cluster.kubectl(*listing).stdout
    notes = cluster.run("helm", "get", "notes", "tesferry", "-n", SERVICES).stdout
    assert "leave the cached files in /run/node-cache" in notes


def test_a_rollback_goes_from_postgresql_to_sqlite(release):
    release.helm("rollback", "1", "--wait")
    eventually(lambda: len(release.gateways) == 1)
    tes = release.login("operator", "--admin")
    assert tes.list(state="COMPLETE")["tasks"]  # Those from before the upgrade.


def test_an_autoscaled_service_can_be_given_a_fixed_number_of_replicas(cluster, release):
    release.upgrade({"verifier": {"replicas": 1, "maxReplicas": 1}})
    eventually(lambda: len(cluster.objects("pods", "tesferry/service=verifier", SERVICES)) == 1)


def test_an_uninstall_leaves_the_data_and_no_key_or_right(cluster, release):
    said = release.helm("uninstall", "--wait")
    for name in (TASKS, f"{TASKS}-lab-a", "tesferry-gateway-database"):
        assert f"] {name}\n" in said
    kinds = "deployments,cronjobs,jobs,services,secrets,configmaps,pvc,roles,clusterroles"
    left = cluster.kubectl(
        "get", kinds, "-A", "--selector=app.kubernetes.io/instance=tesferry", "--output=name"
    )
    assert sorted(left.stdout.split()) == [
        "persistentvolumeclaim/shared",
        "persistentvolumeclaim/tesferry-gateway-database",
    ]
    secrets = cluster.objects("secrets", namespace=SERVICES)
    assert {each["metadata"]["name"] for each in secrets} <= {"database"}  # The operator's own.
