"""The log that a worker keeps in its TES task, and the redacted form in which it is shown."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from datetime import UTC, datetime

from tesferry.files import paths
from tesferry.storage import urls
from tesferry.v1.task_pb2 import FileType, Input, Output, State, Task

_LINES_PER_CALL = 50
_LINE_CHARS = 2000


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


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
