import json
import queue
import signal
import socket
import stat
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tesferry.v1.planner_pb2 import PlanRequest
from tesferry.v1.planner_pb2_grpc import PlannerStub
from tests.support.commands import shell
from tests.support.processes import BIN, background, free_port, installed, wait_until
from tests.support.s3 import S3Server
from tests.support.services import task_of

SERVICES = ("planner", "transfer", "verifier")
Health = health_pb2.HealthCheckResponse


@contextmanager
def served(service, *flags, listen="127.0.0.1:0"):
    """The process, and the address that it logs."""
    command = (BIN / "tesferry", "serve", service, "--listen", listen, *flags)
    with background(*command, stderr=subprocess.PIPE, text=True, umask=0) as process:
        yield process, json.loads(process.stderr.readline())["address"]


def health(address, service=""):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        return health_pb2_grpc.HealthStub(channel).Check(request).status


@pytest.mark.parametrize("service", SERVICES)
def test_a_service_has_health_reflection_and_metrics(service):
    name, metrics = f"tesferry.v1.{service.title()}", f"127.0.0.1:{free_port()}"
    with served(service, "--metrics-listen", metrics) as (process, address):
        assert health(address) == health(address, name) == Health.SERVING
        with grpc.insecure_channel(address) as channel:
            listed = ProtoReflectionDescriptorDatabase(channel).get_services()
        assert [each for each in listed if each.startswith("tesferry")] == [name]
        with urllib.request.urlopen(f"http://{metrics}/metrics") as response:
            exposed = response.read().decode()
        assert [each for each in SERVICES if f"tesferry_{each}_" in exposed] == [service]
        process.terminate()
        assert process.wait(30) == 0


def test_a_unix_socket_is_private(tmp_path):
    with served("planner", listen=f"unix:{tmp_path}/s") as (_, address):
        assert health(address) == Health.SERVING
        assert stat.S_IMODE((tmp_path / "s").stat().st_mode) == 0o600


@pytest.mark.parametrize("finishes", [True, False])
def test_sigterm_turns_health_off_and_then_drains(finishes):
    probes = f"127.0.0.1:{free_port()}"
    requests = queue.Queue()
    flags = ("--health-listen", probes, "--grace", 30 if finishes else 5)
    with (
        served("planner", *flags) as (process, address),
        grpc.insecure_channel(address) as channel,
    ):
        grpc.channel_ready_future(channel).result(30)
        call = PlannerStub(channel).Plan(iter(requests.get, None))
        # A later call on the same connection shows that the server has the first.
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: health(probes) == Health.NOT_SERVING)
        if finishes:
            requests.put(PlanRequest(task=task_of()))
            requests.put(None)
            assert [response.plan.version for response in call] == [4]
        assert process.wait(20) == 0
        requests.put(None)


def test_a_stuck_transfer_does_not_keep_the_process(tesferry, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        tesferry.config |= {
            "GenericS3": [S3Server(endpoint).entry()],
            "Transfer": {"IdleTimeout": "1h"},
        }
        server = ("transfer", "--grace=0", "--config", tesferry.config_file())
        client = ("stage", "--work-dir", tmp_path / "w", "--patience=0", "--transfer")
        inputs = [{"path": "/in/f", "url": "s3://lab/f"}]
        with (
            served(*server, listen=f"unix:{tmp_path}/s") as (process, address),
            tesferry.started(*client, address, inputs=inputs) as (_, wait),
            silent.accept()[0],
        ):
            process.terminate()
            assert process.wait(60) == 0
            assert wait().state == "SYSTEM_ERROR"


def test_run_uses_services_at_addresses_with_tls_and_a_token(tesferry, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("tesferry.test")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    issued.private_key_pem.write_to_path(tmp_path / "key")
    (tmp_path / "token").write_text("open sesame\n")
    token = ("--token-file", tmp_path / "token")
    secure = ("--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key", *token)
    tesferry.workspaces.mkdir()
    tesferry.config["Transfer"] = {"WorkspaceRoots": [str(tesferry.workspaces)]}
    flags = ["--runtime=process", "--tls-ca", tmp_path / "ca", "--tls-server-name=tesferry.test"]
    task = {"executors": [shell("echo 1 > o/f")], "outputs": [{"path": "/o/f", "url": "/shared/f"}]}
    with ExitStack() as stack:
        for service in SERVICES:
            server = served(service, "--config", tesferry.config_file(), *secure)
            flags += [f"--{service}", stack.enter_context(server)[1]]
        del tesferry.config["SharedVolume"]  # Embedded services would now refuse the task.
        assert tesferry("run", *flags, *token, **task).printed == [""]
        assert "no valid token" in tesferry("run", *flags, **task).system_logs
    assert (tesferry.share / "f").read_text() == "1\n"
    assert list(tesferry.workspaces.iterdir()) == []


def test_a_transfer_service_on_tcp_needs_its_allow_list(tesferry, tmp_path):
    with served("transfer") as (_, address):
        ending = tesferry("stage", "--work-dir", tmp_path / "w", "--transfer", address)
    assert (ending.code, ending.state) == (1, "SYSTEM_ERROR")
    assert "Transfer.WorkspaceRoots" in ending.system_logs


def test_an_unreachable_service_is_a_system_error(tesferry, tmp_path):
    address = f"unix:{tmp_path}/absent"
    ending = tesferry("run", "--runtime=process", "--planner", address, "--patience=0")
    assert (ending.code, ending.state) == (1, "SYSTEM_ERROR")
    assert f"{address} did not answer" in ending.system_logs


@pytest.mark.parametrize(
    ("flags", "code", "remedy"),
    [
        (["--listen", "localhost"], 2, "give HOST:PORT"),
        (["--listen", "0.0.0.0:0"], 2, "--insecure"),
        (["--listen", "127.0.0.1:0", "--tls-client-ca", __file__], 2, "without both --tls-cert"),
        (["--listen", "127.0.0.1:0", "--token-file", "/dev/null"], 2, "is empty"),
        (["--listen", "unix:/no/such/directory/s"], 1, "cannot listen"),
    ],
)
def test_serve_refuses_flags_that_cannot_work(flags, code, remedy):
    done = installed("tesferry", "serve", "planner", *flags, timeout=60)
    assert done.returncode == code
    assert remedy in done.stderr
