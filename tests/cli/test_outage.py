"""The local commands, when a store does not answer."""

import signal

import pytest

from tests.support.commands import shell
from tests.support.ferry import read_tree
from tests.support.ftp import ftp_server
from tests.support.processes import free_port

pytestmark = pytest.mark.real


@pytest.mark.parametrize("scheme", ["ftp"])
def test_a_mistyped_endpoint_fails_its_inputs_together(tesferry, tmp_path, scheme):
    endpoint = f"127.0.0.1:{free_port()}"
    tesferry.config["Transfer"] = {"FirstAnswerTimeout": "1s"}
    tesferry.config["GenericS3"] = [{"Endpoint": f"http://{endpoint}", "Key": "k", "Secret": "s"}]
    base = "s3://lab" if scheme == "s3" else f"{scheme}://{endpoint}"
    inputs = [{"url": f"{base}/{number}", "path": f"/in/{number}"} for number in range(50)]

    ending = tesferry("stage", "--work-dir", tmp_path / "kept", inputs=inputs)

    assert ending.state == "SYSTEM_ERROR"
    assert ending.system_logs.count("has never answered") == len(inputs)


def test_a_run_that_is_interrupted_while_it_waits_can_be_published_later(tesferry, tmp_path):
    mistyped = {"path": "/out/f", "url": f"ftp://127.0.0.1:{free_port()}/f"}
    task = {"id": "t", "executors": [shell("echo work > $TES_WORK_DIR/out/f")]}
    with tesferry.started("run", "--runtime", "process", outputs=[mistyped], **task) as started:
        process, ending = started
        assert any("waiting for a store" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert ending().state == "CANCELED"

    with ftp_server(tesferry.share) as server:
        outputs = [mistyped | {"url": f"{server.endpoint}/f"}]
        again = tesferry("publish", "--work-dir", tesferry.workspaces / "t", outputs=outputs)

    assert (again.state, read_tree(tesferry.share)) == ("COMPLETE", {"f": b"work\n"})
