"""What a task's job asks for, and what becomes of the task when Slurm ends or refuses the job."""

import json
import os
import re
import signal

import pytest

from tests.slurm import site
from tests.support.encryption import KeyPair
from tests.support.processes import BIN, wait_until

SECRET = "canary-0123456789"
POLITE = "trap 'exit 0' TERM; echo started; sleep 1000 & wait"
PATIENCE = 180


@pytest.fixture(scope="module")
def account(minio):
    profiles = [
        {"Name": "second", "Partition": "second", "Options": ["--comment=of the profile"]},
        {"Name": "short", "Partition": "short"},
        {"Name": "closed", "Partition": "closed"},
    ]
    options = ["--time=7", "--comment=of all", "--mem-per-cpu=300"]
    with site.Account(Account="lab", Options=options, Profiles=profiles) as account:
        account.bucket = minio.new_bucket()
        account.configure({"GenericS3": [{"Endpoint": minio.endpoint}]})
        keys = {"AWS_ACCESS_KEY_ID": minio.key, "AWS_SECRET_ACCESS_KEY": minio.secret}
        account.environment |= keys | {"AWS_DEFAULT_REGION": "us-east-1", "UNRELATED": SECRET}
        account.start_gateway()
        yield account


def running(account, script=POLITE, **task):
    """The task's id and its job, once its executor has printed something."""
    task_id = account.tes.create(executors=[account.shell(script)], **task)
    wait_until(lambda: account.tes.printed(task_id), PATIENCE)
    return task_id, site.active_jobs(task_id)[-1]


def ending(account, task_id):
    task = account.tes.wait(task_id, timeout=PATIENCE)
    return task["state"], " ".join(task["logs"][-1].get("system_logs", ()))


def await_retry(account, task_id, cause):
    pattern = f"Attempt 1 was lost: .*{cause}"
    wait_until(lambda: re.search(pattern, json.dumps(account.tes.get(task_id))), PATIENCE)


def waits_for(account, task_id, words):
    wait_until(lambda: words in json.dumps(account.tes.report(task_id)), PATIENCE)
    assert account.tes.state(task_id) == "QUEUED"


def test_resources_become_the_request_and_no_text_or_secret_of_the_task_does(account):
    parameters = {"wall_time": "90m", "profile": "second"}
    task_id, job = running(
        account,
        name=f"x\n#SBATCH --comment={SECRET}\n$(touch injected)",
        resources={"cpu_cores": 2, "ram_gb": 1, "backend_parameters": parameters},
        inputs=[{"url": account.bucket.put(SECRET, b"x"), "path": "/in/f"}],
    )
    shown = site.run("scontrol", "show", "job", job.id)
    script = site.run("scontrol", "write", "batch_script", job.id, "-")
    (environment,) = site.STATE.glob(f"hash.*/job.{job.id}/environment")
    stored = shown + script + environment.read_text(errors="replace")
    account.tes.cancel(task_id)

    asked = dict(re.findall(r"(\w+)=(\S+)", shown))
    names = "NumCPUs", "MinMemoryNode", "TimeLimit", "Partition", "Account", "UserId", "Requeue"
    assert [asked[name] for name in names] == [
        *("2", "1.50G", "02:00:00", "second", "lab", "nobody(65534)", "0")
    ]
    assert "Comment=of the profile" in shown
    assert script == '#!/bin/sh\nexec "$@"\n'
    assert SECRET not in stored + (account.records / ".setup").read_text()
    assert account.bucket.server.secret not in stored
    assert (account.records / ".setup").stat().st_mode & 0o077 == 0
    assert ending(account, task_id)[0] == "CANCELED"
    assert account.tes.get(task_id)["logs"][0]["metadata"]["node"] == "node2"


def test_a_task_whose_wall_time_just_fits_its_partition_runs(account):
    parameters = {"wall_time": "50m", "profile": "short"}
    task_id, job = running(account, resources={"backend_parameters": parameters})
    shown = site.run("scontrol", "show", "job", job.id)
    account.tes.cancel(task_id)

    assert "TimeLimit=01:00:00" in shown
    assert ending(account, task_id)[0] == "CANCELED"


def test_a_pending_job_is_queued_with_slurms_reason_and_goes_with_a_cancel(account):
    closed = {"backend_parameters": {"profile": "closed"}}
    scatter = [
        account.tes.create(executors=[account.shell("true")], resources=closed) for _ in range(8)
    ]
    for task_id in scatter:
        waits_for(account, task_id, "is pending (PartitionDown)")
    for task_id in scatter:
        account.tes.cancel(task_id)
    assert {ending(account, task_id)[0] for task_id in scatter} == {"CANCELED"}
    wait_until(lambda: not any(map(site.active_jobs, scatter)), PATIENCE)


def test_scancel_ends_a_pending_task_and_a_running_one_whose_executor_exits_0(account):
    closed = {"backend_parameters": {"profile": "closed"}}
    pending = account.tes.create(executors=[account.shell("true")], resources=closed)
    started, job = running(account)
    (queued,) = wait_until(lambda: site.active_jobs(pending))
    site.run("scancel", job.id, queued.id)
    for task_id in (pending, started):
        state, logs = ending(account, task_id)
        assert (state, "was canceled with scancel" in logs) == ("SYSTEM_ERROR", True), logs
        assert len(site.jobs(task_id)) == 1


def test_a_job_at_its_time_limit_ends_the_task_with_that_cause(account):
    task_id, job = running(account)
    site.run("scontrol", "update", f"jobid={job.id}", "endtime=now+2")
    state, logs = ending(account, task_id)
    assert (state, "reached its time limit" in logs) == ("SYSTEM_ERROR", True), logs


@pytest.mark.parametrize(
    ("resources", "cause"),
    [({"ram_gb": 0.1}, "it asked for 103 MiB"), ({}, "its Slurm job's 300 MiB")],
    ids=["its own", "the job's"],
)
def test_a_child_that_is_killed_at_a_memory_limit_fails_an_executor_that_exits_0(
    account, resources, cause
):
    hungry = account.shell("head -c 2000000000 /dev/zero | tail; exit 0")
    state, logs = ending(account, account.tes.create(executors=[hungry], resources=resources))
    assert (state, "out of memory" in logs, cause in logs) == ("EXECUTOR_ERROR", True, True), logs


def test_a_job_has_the_crypt4gh_keys_and_its_executor_no_network(new_account):
    account = new_account({"Executors": {"Network": "none"}})
    team = KeyPair(keys := account.directory("keys"), "team", "word")
    section = team.section(str(account.share))
    section["Crypt4GH"]["KeyFile"] = "keys/team.sec"  # Beside the config.
    account.configure(section)
    for file in keys.iterdir():
        os.chown(file, site.UID, site.UID)
    (account.share / "in").write_bytes(team.encrypt(b"genome"))
    task_id = account.start_gateway().create(
        executors=[account.shell("cat in/f > out/f; ls -l /proc/self/ns/net; cat /proc/net/dev")],
        inputs=[{"url": f"file://{account.share}/in", "path": "/in/f"}],
        outputs=[{"url": f"file://{account.share}/out", "path": "/out/f"}],
    )
    state, logs = ending(account, task_id)
    assert state == "COMPLETE", logs
    assert team.decrypt((account.share / "out").read_bytes()) == b"genome"
    printed = account.tes.get(task_id)["logs"][0]["logs"][0]["stdout"]
    assert re.search(r"net:\[\d+]", printed)[0] != os.readlink("/proc/self/ns/net")
    assert re.findall(r"(?m)^ *(\w+): ", printed) == ["lo"]


def test_a_job_that_no_node_could_run_fails_in_slurms_words(account):
    task_id = account.tes.create(executors=[account.shell("true")], resources={"ram_gb": 500})
    state, logs = ending(account, task_id)
    assert (state, "Memory specification can not be satisfied" in logs) == ("SYSTEM_ERROR", True)


def test_a_requeued_job_runs_no_executor_again_and_its_task_gets_a_new_attempt(account):
    task_id, job = running(account, resources={"preemptible": True})
    site.run("scontrol", "update", f"jobid={job.id}", "requeue=1")
    site.run("scontrol", "requeue", job.id)
    await_retry(account, task_id, "was requeued")
    wait_until(lambda: job.id not in [each.id for each in site.active_jobs(task_id)], PATIENCE)
    account.tes.cancel(task_id)
    assert ending(account, task_id)[0] == "CANCELED"


def test_a_task_runs_once_if_the_gateway_dies_inside_sbatch_or_its_job_is_doubled(new_account):
    account = new_account()
    answered = "until [ -e answered ]; do sleep 0.1; done"
    account.wrap("sbatch", f'{answered}; $REAL "$@"; $REAL "$@"; rm bin/sbatch; kill -9 $PPID')
    tes = account.start_gateway()
    output = {"url": f"file://{account.share}/runs", "path": "/out/runs"}
    task_id = tes.create(
        executors=[account.shell("echo ran >> out/runs; sleep 2")], outputs=[output]
    )
    (account.home / "answered").touch()
    account.gateway.process.wait(PATIENCE)
    account.start_gateway()
    state, logs = ending(account, task_id)
    assert (state, (account.share / "runs").read_text()) == ("COMPLETE", "ran\n"), logs
    assert (len(site.jobs(task_id)), "lost" in logs) == (2, False)


def test_a_submit_limit_and_an_unanswered_submit_mean_waiting(new_account):
    account = new_account()
    refusal = "sbatch: error: QOSMaxSubmitJobPerUserLimit"
    account.wrap("sbatch", f"echo {refusal} >&2; exit 1")
    task_id = account.start_gateway().create(executors=[account.shell("true")])
    waits_for(account, task_id, "QOSMaxSubmitJobPerUserLimit")
    account.wrap("sbatch", '$REAL "$@"; echo Socket timed out on send/recv operation >&2; exit 1')
    assert ending(account, task_id)[0] == "COMPLETE"
    assert len(site.jobs(task_id)) == 1


def test_a_workspace_on_scratch_is_read_and_removed_by_jobs_on_its_node(new_account):
    """Slurm would put a job on the first node, unless it is told otherwise."""
    account = new_account(on_scratch=True)
    account.wrap("sbatch", 'rm bin/sbatch; exec $REAL --nodelist=node2 "$@"')
    tes = account.start_gateway()
    task_id = tes.create(executors=[account.shell("echo notes > v/f; exit 3")], volumes=["/v"])
    assert ending(account, task_id)[0] == "EXECUTOR_ERROR"
    account.wrap("sbatch", 'echo "$@" >> submits; exec $REAL "$@"')
    files = "tasks", "files", task_id, "/v/f", "--server", tes.url
    assert wait_until(lambda: account.call(BIN / "tesferry", *files).stdout) == "notes\n"
    assert f"node2:{account.workspace(task_id)}" in json.dumps(tes.report(task_id))

    (stray := account.workspace(task_id).with_name("released-while-the-node-was-down")).mkdir()
    tes.using(prefix="/tesferry/v1").call("POST", f"/tasks/{task_id}:discard")
    wait_until(lambda: not (stray.exists() or account.workspace(task_id).exists()), PATIENCE)
    submits = (account.home / "submits").read_text().splitlines()
    assert {"--nodelist=node2" in each for each in submits} == {True}


def test_a_task_outlasts_slurmctld_and_a_worker_outlasts_its_slurmd(account, whole_cluster):
    awaiting = "echo started; until [ -e v/go ]; do sleep 0.1; done"
    task_id, job = running(account, awaiting, volumes=["/v"], resources={"preemptible": True})
    site.kill_daemon("slurmctld", signal.SIGTERM)
    try:
        later = account.tes.create(executors=[account.shell("true")])
        waits_for(account, later, "Slurm does not answer")
    finally:
        site.start_daemon("slurmctld")
    assert ending(account, later)[0] == "COMPLETE"

    site.kill_daemon(f"slurmd-{job.node}")
    try:
        site.fail_node(job.node)
        wait_until(lambda: "still runs on" in json.dumps(account.tes.report(task_id)), PATIENCE)
        (account.workspace(task_id) / "v/go").touch()
        state, logs = ending(account, task_id)
        assert (state, "lost" in logs) == ("COMPLETE", False), logs
    finally:
        site.start_daemon(f"slurmd-{job.node}")
        site.resume_node(job.node)


def test_a_failed_node_follows_the_ruling_on_lost_nodes(account, whole_cluster):
    second = {"backend_parameters": {"profile": "second"}}
    plain, _ = running(account, resources=second)
    retried, _ = running(account, resources=second | {"preemptible": True})
    site.fail_node("node2")
    try:
        state, logs = ending(account, plain)
        await_retry(account, retried, "its node failed")
    finally:
        account.tes.cancel(retried)
        site.resume_node("node2")
    assert (state, "because its node failed" in logs) == ("SYSTEM_ERROR", True), logs


def test_doctor_runs_a_job_and_says_what_its_node_lacks(new_account):
    account = new_account(on_scratch=True)
    command = "doctor", "--only", "slurm"
    healthy = account.tesferry(*command)
    assert (healthy.returncode, "5 passed" in healthy.stdout) == (0, True), healthy
    account.configure({"Slurm": {"ScratchDir": "/usr/scratch"}})
    assert re.search(r"FAIL +workspaces .*/usr/scratch", account.tesferry(*command).stdout)
    account.configure({"Slurm": {"Partition": "absent"}})
    assert re.search(r"FAIL +job .*invalid partition", account.tesferry(*command).stdout)


def test_a_teams_task_has_its_account_and_a_node_without_the_runtime_says_so(new_account):
    account = new_account({"Teams": [{"Name": "lab", "Slurm": {"Account": "grant"}}]})
    account.configure({"SharedVolume": {}, "Executors": {"Network": "none"}})
    key = account.tesferry("keys", "create", "ada", "--team", "lab").stdout.strip()
    account.tes = account.start_gateway(has_logins=True).using(key=key)
    task_id = account.tes.create(executors=[account.shell("true")])
    assert ending(account, task_id)[0] == "COMPLETE"
    assert "Account=grant" in site.run("scontrol", "show", "job", site.jobs(task_id)[0].id)

    account.wrap("apptainer", "echo not on this node >&2; exit 1")
    state, logs = ending(account, account.tes.create(executors=[account.shell("true")]))
    assert (state, "not on this node" in logs) == ("SYSTEM_ERROR", True), logs
