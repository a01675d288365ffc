"""A worker's writes to its task's record: its claim, its progress and its checkpoints.

Each is a write to etcd that every planner is told of, so what can share a write does.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from pathlib import Path

from tesferry import CanceledError, ClusterError
from tesferry.v1 import planner_pb2
from tesferry.v1.planner_pb2 import TaskTrace
from tesferry.v1.stored_pb2 import Checkpoint, TaskHead
from tesferry.v1.task_pb2 import State, Task
from tesferry.v1.transfer_pb2 import Progress
from tesferry.v1.verifier_pb2 import VerifyRequest, VerifyResponse
from tesferry_kube import records
from tesferry_kube.records import Record
from tesferry_kube.settings import LAUNCH_DIRECTORY
from tesferry_worker.checkpoints import checkpoint_of
from tesferry_worker.observer import LogObserver, Phase
from tesferry_worker.runtimes.interface import Step
from tesferry_worker.task_log import cause_of_failure

_SECONDS_BETWEEN_LISTS = 10
_SECONDS_BETWEEN_CAUSES = 30
# No executor mounts the top of this directory.
_STAGED_CHECKPOINT = Path(LAUNCH_DIRECTORY, "checkpoint")


class RecordWriter(LogObserver):
    """The Pod worker's observer and CheckpointStore.

    Writes are fenced: once another worker or a planner has the task, each raises SystemExit.
    """

    def __init__(self, record: Record, worker: str, task: Task) -> None:
        super().__init__()
        self.trace = TaskTrace()
        self.record = record
        self.worker = worker
        self.interruption = planner_pb2.INTERRUPTION_UNSPECIFIED
        """How the cluster took an executor's Pod away, for `finish` to record."""
        self._task = task
        self._next_list = self._next_cause = 0.0

    def claim(self, *, has_workspace: bool = True) -> str:
        """Take the task over, if it still needs a worker. Returns the one that had it, if any."""
        earlier = ""

        def take(head: TaskHead) -> None:
            nonlocal earlier
            if needs_worker(head):
                earlier = head.worker if head.worker != self.worker else earlier
                head.worker, head.has_workspace = self.worker, has_workspace
                if not head.executors_begun:
                    _enter(head, planner_pb2.PHASE_STAGING, State.INITIALIZING)

        self.record.update(take)
        return earlier

    def began(self, phase: Phase, total: int) -> None:
        super().began(phase, total)
        if phase != Phase.EXECUTING:  # `begin_executor` follows at once.
            stored = planner_pb2.Phase.Value(f"PHASE_{phase.name}")
            self._write(lambda head: _enter(head, stored, self._task.state))

    @property
    def executors_begun(self) -> int:
        return self.record.head.executors_begun

    def begin_executor(self, index: int) -> None:
        def begin(head: TaskHead) -> None:
            status = head.status
            if status.state == State.CANCELING:
                raise CanceledError
            head.executors_begun = index + 1
            status.phase = planner_pb2.PHASE_EXECUTING
            status.state = State.RUNNING if index else status.state
            if not status.detail.startswith(f"executors[{index}] waits"):
                status.detail = f"executors[{index}] is starting"

        self._write(begin)

    def withdraw_executor(self, index: int) -> None:
        """Undo `begin_executor` for one that is known not to exist, so a replacement may run it."""

        def withdraw(head: TaskHead) -> None:
            head.executors_begun = index

        self._write(withdraw)

    def copied(self, progress: Progress) -> None:
        def describe(head: TaskHead) -> None:
            head.status.detail = progress.waiting

        super().copied(progress)
        has_flipped = bool(progress.waiting) != bool(self.record.head.status.detail)
        if has_flipped or (progress.waiting and time.monotonic() >= self._next_cause):
            self._next_cause = time.monotonic() + _SECONDS_BETWEEN_CAUSES
            self._show(describe)

    def verified(self, count: int, response: VerifyResponse) -> None:
        super().verified(count, response)
        if response.waiting.count and time.monotonic() >= self._next_list:
            self._next_list = time.monotonic() + _SECONDS_BETWEEN_LISTS
            self._show(lambda head: head.status.waiting.CopyFrom(response.waiting))

    def show_running(self, detail: str) -> None:
        self._show(lambda head: _enter(head, planner_pb2.PHASE_EXECUTING, State.RUNNING, detail))

    def show_waiting(self, step: Step, cause: str, *, is_queued: bool) -> None:
        """A task is not called QUEUED again once one of its executors has run."""
        state = State.RUNNING if step.index else State.QUEUED if is_queued else State.INITIALIZING
        detail = f"{step.field} waits: {cause}"
        self._show(lambda head: _enter(head, planner_pb2.PHASE_EXECUTING, state, detail))

    def load(self) -> Checkpoint:
        return self.record.checkpoint()

    def save(self, checkpoint: Checkpoint) -> None:
        self._save(checkpoint, also=lambda head: None)

    def finish(self, *, keeps_workspace: bool) -> None:
        def end(head: TaskHead) -> None:
            head.status.keeps_workspace = keeps_workspace
            head.status.interruption = self.interruption
            records.end(head, self._task.state, cause_of_failure(self._task, self.trace))

        self._save(checkpoint_of(self._task, self.trace), also=end)

    def hand_over(self, proof: VerifyRequest) -> None:
        """Store the receipts, and leave their verification to the planners."""
        awaits_export = any(receipt.HasField("export") for receipt in proof.receipts)
        is_needed = awaits_export or bool(proof.summary.failure_count)
        self._save(
            checkpoint_of(self._task, self.trace, proof),
            also=lambda head: records.hand_over(head, needs_workspace=is_needed),
        )

    def _save(self, checkpoint: Checkpoint, also: Callable[[TaskHead], None]) -> None:
        """`also` changes the head in the same write."""
        chunks, earlier = self.record.store(checkpoint), copy(self.record.head.checkpoint)

        def point(head: TaskHead) -> None:
            records.set_checkpoint(head, chunks, checkpoint.trace)
            also(head)

        self._write(point)
        self.record.discard(earlier)

    def _show(self, change: Callable[[TaskHead], None]) -> None:
        """Tell watchers what is going on. The work does not depend on this getting through."""
        with suppress(ClusterError):
            self._write(change)

    def _write(self, change: Callable[[TaskHead], None]) -> None:
        def fenced(head: TaskHead) -> None:
            if head.worker != self.worker or not needs_worker(head):
                raise SystemExit(1)
            change(head)

        self.record.update(fenced)


class SinglePodWriter(RecordWriter):
    """Stores a checkpoint in the cluster only if a caller or a later Pod could use it.

    The init container's reaches the worker container as a file.
    """

    _latest = Checkpoint()

    def load(self) -> Checkpoint:
        if not _STAGED_CHECKPOINT.exists():
            return super().load()
        self._latest = Checkpoint.FromString(_STAGED_CHECKPOINT.read_bytes())
        return self._latest

    def save(self, checkpoint: Checkpoint) -> None:
        if checkpoint == self._latest or checkpoint.HasField("proof"):  # See `hand_over`.
            return
        self._latest, done = checkpoint, len(checkpoint.log.logs)
        is_nearly_over = done == len(self._task.executors) and not self._task.outputs
        if (done or checkpoint.log.system_logs) and not is_nearly_over:
            super().save(checkpoint)

    def leave_for_worker_container(self) -> None:
        """The checkpoint from just before the executor, which alone has the cache's binds."""
        _STAGED_CHECKPOINT.write_bytes(self._latest.SerializeToString())


def needs_worker(head: TaskHead) -> bool:
    return not (head.status.HasField("end_time") or head.HasField("hand_over"))


def _enter(
    head: TaskHead, phase: planner_pb2.Phase.ValueType, state: State.ValueType, detail: str = ""
) -> None:
    status = head.status
    status.phase, status.detail = max(status.phase, phase), detail
    if status.state != State.CANCELING:
        status.state = state
