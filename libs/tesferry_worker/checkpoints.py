"""A task's finished work, stored so that another worker can continue from it."""

from collections.abc import Iterable
from typing import Protocol

from tesferry.v1.plan_pb2 import Bind
from tesferry.v1.planner_pb2 import TaskTrace
from tesferry.v1.stored_pb2 import Checkpoint
from tesferry.v1.task_pb2 import Task
from tesferry.v1.verifier_pb2 import VerifyRequest


class CheckpointStore(Protocol):
    """Storage for one attempt. A write is durable when it returns.

    A store that several workers can reach must refuse the writes of all but the latest.
    """

    @property
    def executors_begun(self) -> int:
        """How many executors any worker has started. None of them may start again."""

    def begin_executor(self, index: int) -> None:
        """Record that this executor is about to start."""

    def load(self) -> Checkpoint:
        """The latest checkpoint, or an empty one."""

    def save(self, checkpoint: Checkpoint) -> None:
        """Replace the latest checkpoint."""


def checkpoint_of(
    task: Task,
    trace: TaskTrace,
    proof: VerifyRequest | None = None,
    cache_binds: Iterable[Bind] = (),
) -> Checkpoint:
    """All that a worker has added to a task. Inline content is not stored again."""
    return Checkpoint(
        log=task.logs[-1],
        input_types=[each.type for each in task.inputs],
        output_types=[each.type for each in task.outputs],
        trace=trace,
        proof=proof,
        cache_binds=cache_binds,
    )


def restore(task: Task, checkpoint: Checkpoint) -> None:
    """Put what `checkpoint_of` took from a task back into the task as it was submitted."""
    for source, kind in zip(task.inputs, checkpoint.input_types, strict=False):
        source.type = kind
    for destination, kind in zip(task.outputs, checkpoint.output_types, strict=False):
        destination.type = kind
    if checkpoint.HasField("log"):
        (task.logs[-1] if task.logs else task.logs.add()).CopyFrom(checkpoint.log)
