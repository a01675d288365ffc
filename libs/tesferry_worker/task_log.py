"""The log that a worker keeps in its TES task, and the redacted form in which it is shown."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from datetime import UTC, datetime

from tesferry.errors import describe
from tesferry.files import paths
from tesferry.storage import urls
from tesferry.v1.planner_pb2 import TaskTrace
from tesferry.v1.task_pb2 import ExecutorLog, FileType, Input, Output, State, Task

_LINES_PER_CALL = 50
_LINE_CHARS = 2000
_EXIT_CODES = {
    126: "That code usually means that its command is not executable.",
    127: "That code usually means that a command was not found.",
    137: "That code means that it was killed, often for lack of memory.",
}


def now() -> str:
    return timestamp(datetime.now(UTC))


def timestamp(moment: datetime) -> str:
    """A time in UTC, as TES writes it."""
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def new_attempt(task: Task) -> Task:
    """The task at the start of an attempt. A state or logs that came with it are dropped."""
    started = as_request(task)
    started.state = State.INITIALIZING
    started.logs.add(start_time=now())
    return started


def as_request(task: Task) -> Task:
    request = copy(task)
    request.ClearField("state")
    request.ClearField("logs")
    return request


def add_system_logs(task: Task, lines: Sequence[str]) -> None:
    """Each call has its own bound, so warnings never crowd out a cause."""
    system_logs = task.logs[-1].system_logs
    system_logs.extend(line[:_LINE_CHARS] for line in lines[:_LINES_PER_CALL])
    if len(lines) > _LINES_PER_CALL:
        system_logs.append(f"… and {len(lines) - _LINES_PER_CALL} more.")


def executor_failed(task: Task, runs: Iterable[ExecutorLog]) -> bool:
    """Whether one of these runs of the task's executors keeps the next from starting."""
    return any(
        run.exit_code and not executor.ignore_error
        for run, executor in zip(runs, task.executors, strict=False)
    )


def cause_of_failure(task: Task, trace: TaskTrace) -> str:
    """Why a task failed, in a sentence or two. Empty if it did not."""
    if task.state not in (State.EXECUTOR_ERROR, State.SYSTEM_ERROR) or not task.logs:
        return ""
    log = task.logs[-1]
    if task.state == State.EXECUTOR_ERROR and log.logs:
        field = f"executors[{len(log.logs) - 1}]: "
        lines = [line.removeprefix(field) for line in log.system_logs if line.startswith(field)]
        code = log.logs[-1].exit_code
        # The runtime's own line, such as that of an OOM kill, comes before that of the exit code.
        advice = f"It {lines[-2]}" if len(lines) > 1 else _EXIT_CODES.get(code, "")
        return f"{field}exited with code {code}. {advice}".rstrip()[:_LINE_CHARS]
    if trace.failure.message:
        return describe(trace.failure)[:_LINE_CHARS]
    return " ".join(log.system_logs[-1:])


def fill_types(entries: Iterable[Input | Output], types: Mapping[str, FileType.ValueType]) -> None:
    """Give each entry the type that was found at its path, as TES asks of a server."""
    for entry in entries:
        entry.type = types.get(paths.normalise(entry.path), entry.type)


def redacted(task: Task) -> Task:
    """What may be shown of a task. Content, commands and environments may hold secrets."""
    shown = Task(
        id=task.id,
        name=task.name,
        state=task.state,
        inputs=task.inputs,
        outputs=task.outputs,
        logs=task.logs,
    )
    for source in shown.inputs:
        source.ClearField("content")
        source.url = urls.redact(source.url)
    for destination in shown.outputs:
        destination.url = urls.redact(destination.url)
    return shown
