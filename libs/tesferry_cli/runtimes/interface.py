"""What a worker asks of a runtime."""

from dataclasses import dataclass
from typing import Protocol

from tesferry import TesferryError, paths
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import StoragePlan
from tesferry.v1.task_pb2 import Executor, ExecutorLog

TAIL_BYTES = 10 * 1024
NOT_EXECUTABLE = 126
NOT_FOUND = 127


@dataclass(frozen=True)
class Step:
    """One executor of a task whose inputs are staged in `workspace`."""

    index: int
    executor: Executor
    plan: StoragePlan
    workspace: str

    @property
    def field(self) -> str:
        return f"executors[{self.index}]"

    @property
    def sinks(self) -> list[str]:
        """Where stdout and stderr go. Either may name the other."""
        named = {
            f"/dev/{stream}": paths.normalise(getattr(self.executor, stream) or f"/dev/{stream}")
            for stream in ("stdout", "stderr")
        }
        return [named.get(path, path) for path in named.values()]

    def refusal(self, message: str, key: str = "") -> TesferryError:
        """The error for an executor that the runtime could not start, through no exit code."""
        field = f"{self.field}.{key}" if key else self.field
        return TesferryError(Reason.REASON_REJECTED, message, field=field)


class Runtime(Protocol):
    name: str
    can_bind: bool
    """Whether it mounts `StoragePlan.binds`. If not, the planner has every input copied."""
    notice: str
    """What a task's author should know about it, for `system_logs`."""

    def run(self, step: Step) -> ExecutorLog:
        """Run one executor to its end, leaving none of its processes behind.

        The log has the exit code, which is NOT_FOUND for a command that does not exist, and the
        last TAIL_BYTES of each stream. A fault of the runtime or the image raises TesferryError.
        On KeyboardInterrupt the executor is stopped first; raise `Stopped` to keep its log.
        """


class Stopped(KeyboardInterrupt):
    """An executor was interrupted. `log` is what it had done by then."""

    def __init__(self, log: ExecutorLog) -> None:
        self.log = log
