"""The example server as a process, and a plain HTTP client of it."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import urllib3

from tests.support.processes import background, free_port, port_is_open, wait_until

ENDED = ("COMPLETE", "EXECUTOR_ERROR", "SYSTEM_ERROR", "CANCELED")


@dataclass
class Tes:
    url: str

    def send(self, method, path, **options):
        with urllib3.PoolManager(retries=False) as pool:
            return pool.request(method, f"{self.url}/ga4gh/tes/v1{path}", **options)

    def call(self, method, path, **options):
        response = self.send(method, path, **options)
        assert response.status == 200, response.data
        return response.json()

    def create(self, **task):
        return self.call("POST", "/tasks", json=task)["id"]

    def get(self, task_id, view="FULL"):
        return self.call("GET", f"/tasks/{task_id}", fields={"view": view})

    def list(self, **query):
        return self.call("GET", "/tasks", fields=query)

    def cancel(self, task_id):
        return self.call("POST", f"/tasks/{task_id}:cancel")

    def wait(self, task_id, states=ENDED, timeout=60):
        wait_until(lambda: self.get(task_id, "MINIMAL")["state"] in states, timeout)
        return self.get(task_id)


@contextmanager
def frontend(*flags):
    port = free_port()
    command = sys.executable, "-m", "examples.frontend", "--port", port, *flags
    with background(*command, cwd=Path(__file__).parents[2]) as process:
        wait_until(lambda: port_is_open(port) or process.poll() is not None)
        assert process.poll() is None
        yield Tes(f"http://127.0.0.1:{port}")
