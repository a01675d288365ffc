"""A gateway in the test's own process, with real services behind it."""

import asyncio
from contextlib import ExitStack

from tesferry.v1.task_pb2 import State
from tesferry_gateway.gateway import Gateway
from tesferry_gateway.tasks.attempts import Attempts
from tesferry_gateway.tasks.scope import Scope
from tesferry_planner.service import PlannerService
from tesferry_transfer.service import TransferService
from tesferry_verifier.service import VerifierService
from tesferry_worker.runtimes.process import ProcessRuntime
from tests.support.commands import shell
from tests.support.processes import wait_until
from tests.support.services import client_of, config_of, task_of
from tests.support.tes import ENDED


def tasks_of(owner):
    return Scope(owner, frozenset({"default"}))


class Rig(ExitStack):
    """`gateway` is the latest one that was opened. All share one database."""

    def __init__(self, database_url, directory):
        super().__init__()
        self.database_url = database_url
        self.directory = directory
        self.workspaces = directory / "workspaces"
        self.teams = []

    def document(self, **settings):
        return {
            "Gateway": {"Database": self.database_url} | settings,
            "Worker": {"WorkDir": str(self.workspaces)},
            "SharedVolume": {"HostBasePath": "/shared", "ContainerBasePath": str(self.directory)},
            "Teams": self.teams,
        }

    def open(self, client, runtime=None, *, start=True, **settings):
        config = config_of(self.document(**settings))
        self.gateway = self.enter_context(Gateway(config, client, runtime))
        if start:
            self.gateway.start()
        return self.gateway

    def open_local(self, **options):
        config = config_of(self.document())
        services = PlannerService(config), TransferService(config), VerifierService(config)
        return self.open(self.enter_context(client_of(*services)), ProcessRuntime(), **options)

    def create(self, script="true", *, owner="ada", team="default", **fields):
        task = task_of(**{"executors": [shell(script)]} | fields)
        return self.gateway.create(task, owner=owner, team=team)

    def create_gated(self, name, **fields):
        """A task that adds its name to `started()`, and then runs until `open_gate(name)`."""
        script = f"cd {self.directory}; echo {name} >>started; until [ -e gate-{name} ]"
        return self.create(f"{script}; do sleep 0.05; done", **fields)

    def open_gate(self, name):
        (self.directory / f"gate-{name}").touch()

    def started(self, at_least=0):
        file = self.directory / "started"
        file.touch()
        wait_until(lambda: len(file.read_text().split()) >= at_least)
        return file.read_text().split()

    def state(self, task_id):
        return State.Name(asyncio.run(self.gateway.poll(task_id, scope=None)).task.state)

    def task(self, task_id):
        return self.gateway.get(task_id, scope=None).task

    def system_logs(self, task_id):
        return "\n".join(line for log in self.task(task_id).logs for line in log.system_logs)

    def wait(self, task_id, states=ENDED):
        wait_until(lambda: self.state(task_id) in states)
        return self.state(task_id)

    def wait_until_released(self):
        wait_until(lambda: not Attempts(self.gateway.database).unreleased())
