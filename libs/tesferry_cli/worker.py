"""The reference caller: takes one task through the services, by their public API alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

from tesferry import Client, TesferryError
from tesferry.errors import describe
from tesferry.outcomes import Outcome, Verification
from tesferry.v1.plan_pb2 import StoragePlan
from tesferry.v1.task_pb2 import State, Task
from tesferry.v1.transfer_pb2 import Progress
from tesferry.v1.verifier_pb2 import VerifyRequest, VerifyResponse
from tesferry_cli import records
from tesferry_cli.runtimes.interface import Runtime, Step, Stopped


class Phase(StrEnum):
    PLANNING = "planning"
    STAGING = "staging"
    EXECUTING = "executing"
    PUBLISHING = "publishing"
    VERIFYING = "verifying"


class Observer:
    """Hears what a worker does, on the worker's thread. Each method does nothing by default."""

    def began(self, phase: Phase, total: int) -> None:
        """A phase began, with this many executors or receipts; 0 if its size is not known."""

    def copied(self, progress: Progress) -> None:
        """The totals of staging or publishing so far."""

    def executing(self, step: Step) -> None:
        """An executor is about to start. Those before it are in the record."""

    def verified(self, count: int, response: VerifyResponse) -> None:
        """The verifier answered, and has now verified `count` files."""


class Worker:
    """Fills in `record`, a task from `records.new_record`, one phase at a time.

    Call the phases inside `attempt`. The record and the plan are all of a worker's state: to
    resume at publishing, store both, and give them to a new worker.
    """

    def __init__(
        self, client: Client, record: Task, workspace: str, observer: Observer | None = None
    ) -> None:
        self.record = record
        self.workspace = workspace
        self.has_unpublished_outputs = False
        self._client = client
        self._observer = observer or Observer()
        self._log = record.logs[-1]

    @property
    def executor_failed(self) -> bool:
        return any(
            log.exit_code and not executor.ignore_error
            for log, executor in zip(self._log.logs, self.record.executors, strict=False)
        )

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Give the record its final state: COMPLETE only if nothing inside raised or failed."""
        try:
            yield
        except KeyboardInterrupt:
            state = State.CANCELED
            records.note(self.record, ["The task was canceled."])
        except TesferryError as error:
            state = State.EXECUTOR_ERROR if self.executor_failed else State.SYSTEM_ERROR
            records.note(self.record, [describe(each) for each in error.failures])
        else:
            state = State.EXECUTOR_ERROR if self.executor_failed else State.COMPLETE
        self.record.state = state
        self._log.end_time = records.now()

    def plan(self, *, can_bind: bool = False) -> StoragePlan:
        self._observer.began(Phase.PLANNING, 0)
        plan = self._client.plan(records.as_request(self.record), can_bind=can_bind)
        records.note(self.record, plan.warnings)
        return plan

    def stage(self, plan: StoragePlan) -> None:
        """Create the workspace and put every input in it."""
        self._observer.began(Phase.STAGING, 0)
        staging = self._client.stage(
            plan, self.workspace, watch=lambda response: self._observer.copied(response.progress)
        )
        records.fill_types(self.record.inputs, staging.types)
        self._settle(staging)

    def execute(self, plan: StoragePlan, runtime: Runtime) -> None:
        """Run the executors that the record has no log of, in order, until one fails."""
        self.record.state = State.RUNNING
        self._observer.began(Phase.EXECUTING, len(self.record.executors))
        for index in range(len(self._log.logs), len(self.record.executors)):
            if self.executor_failed:
                return
            step = Step(index, self.record.executors[index], plan, self.workspace)
            self._observer.executing(step)
            try:
                self._log.logs.append(runtime.run(step))
            except Stopped as stopped:
                self._log.logs.append(stopped.log)
                raise
            if code := self._log.logs[-1].exit_code:
                ignored = ", which ignore_error allows" if step.executor.ignore_error else ""
                records.note(self.record, [f"{step.field}: exited with code {code}{ignored}."])

    def publish(self, plan: StoragePlan) -> VerifyRequest:
        """Publish what exists, and return the proof that `verify` needs.

        A file's failure is noted and not raised: the other files are still to be verified, and
        the proof's summary counts it, so the verifier fails the task.
        """
        self.record.state = State.RUNNING
        self.has_unpublished_outputs = True
        self._observer.began(Phase.PUBLISHING, 0)
        publication = self._client.publish(
            plan,
            self.workspace,
            executor_failed=self.executor_failed,
            watch=lambda response: self._observer.copied(response.progress),
        )
        records.fill_types(self.record.outputs, publication.types)
        records.note(self.record, publication.warnings)
        records.note(self.record, [describe(each) for each in publication.failures])
        return publication.proof

    def verify(self, proof: VerifyRequest) -> None:
        """Wait for the bucket. However the wait ends, the files verified by then are logged."""
        self._observer.began(Phase.VERIFYING, len(proof.receipts))
        so_far = Verification()

        def watch(response: VerifyResponse) -> None:
            so_far.record(response)
            self._observer.verified(so_far.verified_count, response)

        try:
            verification = self._client.verify(proof, watch=watch)
        finally:
            del self._log.outputs[:]
            self._log.outputs.extend(so_far.outputs)
        self._settle(verification)
        self.has_unpublished_outputs = False

    def clear_mounts(self, plan: StoragePlan) -> None:
        """Delete the parts of the workspace that executors will see."""
        for mount in plan.mounts:
            self._client.remove_workspace(self.record.id, self.workspace + mount.path)

    def remove_workspace(self) -> None:
        """Delete the workspace. A failure is noted, and does not change the task's state."""
        try:
            self._client.remove_workspace(self.record.id, self.workspace)
        except TesferryError as error:
            records.note(self.record, [f"The workspace could not be removed: {error}"])

    def _settle(self, outcome: Outcome) -> None:
        records.note(self.record, outcome.warnings)
        outcome.check()
