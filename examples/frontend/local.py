"""Tasks on this machine: plan, stage, execute, publish and verify, each task on its own thread."""

import threading
from collections.abc import Callable, Sequence
from copy import copy
from datetime import UTC, datetime
from posixpath import normpath

from examples.frontend.sandbox import execute
from tesferry import Client, Publication, Staging, TesferryError
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import StoragePlan
from tesferry.v1.planner_pb2 import TaskStatus
from tesferry.v1.task_pb2 import State, Task


class LocalTasks:
    """Has the calls that a `Client` has for Kubernetes. Tasks are kept in memory only."""

    def __init__(
        self, connect: Callable[[], Client], work_dir: str, bwrap_options: Sequence[str] = ()
    ) -> None:
        self._connect = connect
        self._work_dir = work_dir
        self._bwrap_options = bwrap_options
        self._runs: dict[str, Run] = {}

    def submit(self, task: Task) -> TaskStatus:
        with self._connect() as client:
            plan = client.plan(task)  # So an invalid task is refused, and never gets an id.
        workspace = f"{self._work_dir}/{task.id}"
        run = self._runs[task.id] = Run(task, plan, workspace, self._connect, self._bwrap_options)
        threading.Thread(target=run.carry_out, daemon=True).start()
        return run.status()

    def get(self, task_id: str) -> Task:
        return self._run(task_id).snapshot()

    def list_tasks(self) -> list[TaskStatus]:
        return [run.status() for run in self._runs.copy().values()]

    def cancel(self, task_id: str) -> None:
        self._run(task_id).cancel()

    def _run(self, task_id: str) -> "Run":
        if task_id not in self._runs:
            raise TesferryError(Reason.REASON_NOT_FOUND, "no task has this id.")
        return self._runs[task_id]


class Run:
    def __init__(
        self,
        task: Task,
        plan: StoragePlan,
        workspace: str,
        connect: Callable[[], Client],
        bwrap_options: Sequence[str],
    ) -> None:
        self._task, self._plan, self._workspace = task, plan, workspace
        self._connect, self._bwrap_options = connect, bwrap_options
        self._client = connect()
        self._canceled = threading.Event()
        task.state, task.creation_time = State.INITIALIZING, now()
        del task.logs[:]
        self._log = task.logs.add(start_time=now(), system_logs=plan.warnings)

    def status(self) -> TaskStatus:
        stopping = self._canceled.is_set() and not self._log.end_time
        state = State.CANCELING if stopping else self._task.state
        return TaskStatus(task_id=self._task.id, state=state)

    def snapshot(self) -> Task:
        state = self.status().state  # First, so that a final state comes with the final log.
        task = copy(self._task)
        task.state = state
        return task

    def cancel(self) -> None:
        self._canceled.set()
        self._client.close()  # The services stop work on a call that is cancelled.

    def carry_out(self) -> None:
        try:
            self._steps()
            state = State.COMPLETE
        except (TesferryError, OSError) as error:
            state = State.CANCELED if self._canceled.is_set() else State.SYSTEM_ERROR
            self._log.system_logs.extend(str(error).splitlines())
        if state != State.CANCELED and self._executor_failed():
            state = State.EXECUTOR_ERROR
        self._client.close()
        try:
            with self._connect() as client:
                client.remove_workspace(self._task.id, self._workspace)
        except TesferryError as error:
            self._log.system_logs.append(f"The workspace could not be removed: {error}")
        self._task.state = state
        self._log.end_time = now()

    def _steps(self) -> None:
        client, plan, workspace = self._client, self._plan, self._workspace
        self._note(client.stage(plan, workspace)).check()
        self._task.state = State.RUNNING
        for executor in self._task.executors:
            if self._executor_failed() or self._canceled.is_set():
                break
            started = now()
            log = execute(executor, plan, workspace, self._bwrap_options, self._canceled)
            log.start_time, log.end_time = started, now()
            self._log.logs.append(log)
        # After a cancel the client is closed, so this raises and nothing is published.
        publication = client.publish(plan, workspace, executor_failed=self._executor_failed())
        self._note(publication)
        verification = client.verify(publication.proof)
        self._log.outputs.extend(verification.outputs)
        self._log.system_logs.extend(verification.warnings)
        publication.check()
        verification.check()

    def _executor_failed(self) -> bool:
        ran = zip(self._task.executors, self._log.logs, strict=False)
        return any(log.exit_code and not executor.ignore_error for executor, log in ran)

    def _note(self, outcome: Staging | Publication) -> Staging | Publication:
        """Keep the warnings, and fill in the types of files, as TES asks of a server."""
        self._log.system_logs.extend(outcome.warnings)
        for entry in self._task.inputs if isinstance(outcome, Staging) else self._task.outputs:
            entry.type = outcome.types.get(normpath(entry.path), entry.type)
        return outcome


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
