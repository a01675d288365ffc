"""The example TES server, through the deployed planners."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.frontend.server import frontend
from tests.k8s.harness import address_of
from tests.k8s.lab import shell


@contextmanager
def frontend_of(lab):
    credentials = lab.cluster.credentials("planner")
    with tempfile.TemporaryDirectory() as directory:
        files = [Path(directory, name) for name in ("ca", "certificate", "key")]
        for file in files:
            file.write_bytes(getattr(credentials, file.name))
        flags = "--tls", *files, "--tls-server-name", "planner"
        with frontend("--planner", address_of("planner"), *flags) as tes:
            yield tes


def test_the_example_server_runs_and_lists_a_task_on_kubernetes(lab):
    with frontend_of(lab) as tes:
        task_id = tes.create(
            name="through-the-frontend",
            inputs=[{"content": "hello", "path": "/in/greeting"}],
            outputs=[{"url": lab.bucket.url("frontend/greeting"), "path": "/out/greeting"}],
            executors=[shell("tee /out/greeting </in/greeting")],
        )
        lab.client.wait(task_id)
        task = tes.get(task_id)
        assert task["state"] == "COMPLETE", task["logs"]
        assert task["logs"][0]["logs"][0]["stdout"] == "hello"
        assert lab.bucket.get("frontend/greeting") == b"hello"
        listed = tes.list(name_prefix="through-the-frontend")
        assert listed == {"tasks": [{"id": task_id, "state": "COMPLETE"}]}
        lab.finish(task_id)
        assert tes.send("GET", f"/tasks/{task_id}").status == 404


def test_the_example_server_cancels_a_task_on_kubernetes(lab):
    with frontend_of(lab) as tes:
        task_id = tes.create(executors=[shell("sleep 600")])
        lab.reach_executor(task_id)
        tes.cancel(task_id)
        lab.client.wait(task_id)
        assert tes.get(task_id, "MINIMAL")["state"] == "CANCELED"
        lab.finish(task_id)
