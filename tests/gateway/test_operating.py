"""What an operator does to a running gateway: backups, new certificates, outages and restarts."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
import trustme
import urllib3

from tesferry.rpc.server import Access, Server
from tesferry_gateway.database.connections import Database
from tesferry_planner.service import PlannerService
from tests.support.commands import shell
from tests.support.mounts import mounted
from tests.support.postgres import postgres_server
from tests.support.processes import installed, wait_until
from tests.support.services import config_of
from tests.support.tes import Tes, gateway_process, new_key

pytestmark = pytest.mark.real


def config_for(url, file):
    file.write_text(json.dumps({"Gateway": {"Database": url, "Cores": 4}}))
    return "--config", file


def database(*arguments):
    return installed("tesferry", "database", *arguments)


def readiness(tes):
    return tes.using(prefix="").send("GET", "/readyz").status


def test_a_gateway_moves_to_postgresql_and_back_with_its_keys_and_running_task(tmp_path, postgres):
    old = config_for(f"sqlite:///{tmp_path}/old.db", tmp_path / "old.json")
    new = config_for(postgres.new_database(), tmp_path / "new.json")
    last = config_for(f"sqlite:///{tmp_path}/last.db", tmp_path / "last.json")
    file = tmp_path / "backup"
    script = f"cd {tmp_path}; echo ran >>runs; until [ -e go ]; do sleep 0.1; done"
    with gateway_process("--runtime", "process", *old) as gateway:
        tes = Tes(gateway.url, new_key("ada", *old))
        tags = {str(number): "x" for number in range(60)}
        ended = tes.wait(tes.create(executors=[shell("echo hello")], tags=tags))
        running = tes.create(executors=[shell(script)])
        tes.wait(running, ["RUNNING"])
        assert "2 tasks (1 not ended) and 1 key" in database("backup", file, *old).stdout
        assert "a gateway is using it" in database("restore", file, "--replace", *old).stderr
    assert file.stat().st_mode & 0o777 == 0o600
    assert "--replace" in database("restore", file, *old).stderr
    assert database("restore", file, *new).returncode == 0

    with gateway_process("--runtime", "process", *new) as gateway:
        tes = tes.using(url=gateway.url)
        (tmp_path / "go").touch()
        later = tes.create(executors=[shell("true")])
        assert [tes.wait(each)["state"] for each in (running, later)] == ["COMPLETE"] * 2
        assert (tmp_path / "runs").read_text() == "ran\n"
        assert database("backup", file, *new).returncode == 0
    said = database("restore", file, "--pause", *last).stdout
    assert ("3 tasks" in said, "tesferry queue resume" in said) == (True, True)
    with gateway_process("--runtime", "process", *last) as gateway:
        tes = tes.using(url=gateway.url)
        assert tes.list(view="FULL", tag_key=list(tags)[-1])["tasks"] == [ended]
        assert tes.metrics()("tesferry_gateway_queue_paused") == 1


def test_a_backup_creates_and_migrates_nothing_and_a_wrong_file_is_not_restored(tmp_path):
    url, file = f"sqlite:///{tmp_path}/old.db", tmp_path / "backup"
    config = config_for(url, tmp_path / "config.json")
    assert "no gateway has used it" in database("backup", file, *config).stderr
    Database(url, revision="1").close()
    assert "the database itself" in database("backup", tmp_path / "old.db", *config).stderr
    assert database("backup", file, *config).returncode == 0
    with closing(sqlite3.connect(tmp_path / "old.db")) as source:
        assert source.execute("SELECT * FROM alembic_version").fetchall() == [("1",)]
    assert database("restore", file, *config).returncode == 0
    file.write_bytes(file.read_bytes()[:9000])
    assert "cannot be read as a backup" in database("restore", file, *config).stderr


def test_polls_and_logins_outlast_an_outage_and_a_stopping_replica(tmp_path):
    with postgres_server() as server:
        config = config_for(server.new_database(), tmp_path / "config.json")
        with gateway_process("--planner", f"unix:{tmp_path}/nobody", *config) as gateway:
            tes, other = (Tes(gateway.url, new_key(name, *config)) for name in ("ada", "eve"))
            task_id = tes.create(executors=[shell("true")])
            whole, listed, _ = tes.get(task_id), tes.list(), other.list()
            server.stop()
            wait_until(lambda: readiness(tes) == 503)
            assert (tes.state(task_id), tes.get(task_id)) == ("QUEUED", whole)
            assert other.send("GET", f"/tasks/{task_id}").status == 404
            assert (tes.list(), other.list()) == (listed, {"tasks": []})
            assert tes.send("GET", "/tasks?state=QUEUED").status == 503
            assert tes.send("POST", f"/tasks/{task_id}:cancel").status == 503
            server.start()
            wait_until(lambda: readiness(tes) == 200)

            gateway.process.terminate()
            wait_until(lambda: tes.send("GET", f"/tasks/{task_id}").headers.get("Connection"))
            assert (readiness(tes), tes.state(task_id)) == (503, "QUEUED")
            assert gateway.process.wait(60) == 0


def test_a_gateway_is_not_ready_while_its_databases_disk_is_full(tmp_path):
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=8m") as disk:
        config = config_for(f"sqlite:///{disk}/gateway.db", tmp_path / "config.json")
        with gateway_process("--planner", f"unix:{tmp_path}/nobody", *config) as gateway:
            tes = Tes(gateway.url)
            assert readiness(tes) == 200
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
            wait_until(lambda: readiness(tes) == 503)
            (disk / "filler").unlink()
            wait_until(lambda: readiness(tes) == 200)


def test_renewed_certificates_are_used_without_a_restart(tmp_path):
    ca, cert, key = (tmp_path / name for name in ("ca", "cert", "key"))

    def issue(authority):
        own = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(ca)
        own.cert_chain_pems[0].write_to_path(cert)
        own.private_key_pem.write_to_path(key)

    def is_checked_by_the_planner():
        task = {"outputs": [{"url": "s3://lab/a", "path": "/a"}], "executors": [shell("true")]}
        try:
            return b"outputs[0].path" in tes.send("POST", "/tasks", json=task).data
        except urllib3.exceptions.HTTPError:
            return False

    issue(renewed := trustme.CA())
    access = Access(cert.read_bytes(), key.read_bytes(), ca.read_bytes())
    planner = Server([PlannerService(config_of({}))], "127.0.0.1:0", access)
    issue(trustme.CA())
    flags = [
        *("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", ca, "--no-auth"),
        *("--planner", planner.address, "--planner-tls-ca", ca),
        *("--planner-tls-cert", cert, "--planner-tls-key", key),
    ]
    try:
        with gateway_process(*flags) as gateway:
            tls = {"ca_certs": str(ca), "cert_file": str(cert), "key_file": str(key)}
            tes = Tes(gateway.url, tls=tls)
            assert not is_checked_by_the_planner()
            ca.write_text("half")
            wait_until(lambda: any("keeping the cert" in each["event"] for each in gateway.log))
            issue(renewed)
            wait_until(is_checked_by_the_planner)
            with pytest.raises(urllib3.exceptions.HTTPError):
                tes.using(tls={"ca_certs": str(ca)}).list()
    finally:
        planner.stop(0)
