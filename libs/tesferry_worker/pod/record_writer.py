"""A worker's writes to its task's record: its claim, its progress and its checkpoints."""

import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy

from tesferry import CanceledError, ClusterError
from tesferry.v1 import planner_pb2
from tesferry.v1.stored_pb2 import Checkpoint, TaskHead
from tesferry.v1.task_pb2 import State, Task
from tesferry.v1.verifier_pb2 import VerifyResponse, Waiting
from tesferry_kube import records
from tesferry_kube.records import Record
from tesferry_worker.checkpoints import checkpoint_of
from tesferry_worker.observer import LogObserver, Phase

# Each change of a head is a write to etcd, so a shrinking list of files is not followed closely.
_SECONDS_BETWEEN_LISTS = 10


class RecordWriter(LogObserver):
    """The Pod worker's observer and CheckpointStore.

    Writes are fenced: once another worker or a planner has the task, each raises SystemExit.
    """

    def __init__(self, record: Record, worker: str, task: Task) -> None:
        super().__init__()
        self.record = record
        self._worker = worker
        self._task = task
        self._next_list = 0.0

    def claim(self) -> str:
        """Take the task over, unless it has ended. Returns the worker that had it, if any did."""
        earlier = ""

        def take(head: TaskHead) -> None:
            nonlocal earlier
            if not head.status.HasField("end_time"):
                earlier = head.worker if head.worker != self._worker else earlier
                head.worker, head.has_workspace = self._worker, True
                head.status.phase = max(head.status.phase, planner_pb2.PHASE_QUEUED)

        self.record.update(take)
        return earlier

    def began(self, phase: Phase, total: int) -> None:
        def enter(head: TaskHead) -> None:
            status = head.status
            status.phase = max(status.phase, planner_pb2.Phase.Value(f"PHASE_{phase.name}"))
            status.detail = ""
            if status.state != State.CANCELING:
                status.state = self._task.state

        super().began(phase, total)
        self._write(enter)

    @property
    def executors_begun(self) -> int:
        return self.record.head.executors_begun

    def begin_executor(self, index: int) -> None:
        def begin(head: TaskHead) -> None:
            if head.status.state == State.CANCELING:
                raise CanceledError
            head.executors_begun = index + 1
            head.status.detail = f"executors[{index}] is starting"

        self._write(begin)

    def verified(self, count: int, response: VerifyResponse) -> None:
        super().verified(count, response)
        if response.waiting.count and time.monotonic() >= self._next_list:
            self._next_list = time.monotonic() + _SECONDS_BETWEEN_LISTS
            self.show("", response.waiting)

    def show(self, detail: str, waiting: Waiting | None = None) -> None:
        """Tell watchers what is going on. The work does not depend on this getting through."""

        def describe(head: TaskHead) -> None:
            head.status.detail = detail
            if waiting:
                head.status.waiting.CopyFrom(waiting)

        with suppress(ClusterError):
            self._write(describe)

    def load(self) -> Checkpoint:
        return self.record.checkpoint()

    def save(self, checkpoint: Checkpoint) -> None:
        self._save(checkpoint, also=lambda head: None)

    def _save(self, checkpoint: Checkpoint, also: Callable[[TaskHead], None]) -> None:
        """`also` changes the head in the same write."""
        chunks, earlier = self.record.store(checkpoint), copy(self.record.head.checkpoint)

        def point(head: TaskHead) -> None:
            head.checkpoint.CopyFrom(chunks)
            also(head)

        self._write(point)
        self.record.discard(earlier)

    def finish(self, *, keeps_workspace: bool) -> None:
        def end(head: TaskHead) -> None:
            head.status.keeps_workspace = keeps_workspace
            records.end(head, self._task.state)

        self._save(checkpoint_of(self._task), also=end)

    def _write(self, change: Callable[[TaskHead], None]) -> None:
        def fenced(head: TaskHead) -> None:
            if head.worker != self._worker or head.status.HasField("end_time"):
                raise SystemExit(1)
            change(head)

        self.record.update(fenced)
