"""A task's record: the TES task that a worker fills in, and the report that is made of it."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from datetime import UTC, datetime

from tesferry import paths, urls
from tesferry.v1.task_pb2 import FileType, Input, Output, State, Task

_LINES_PER_NOTE = 50
_LINE_CHARS = 2000


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def new_record(task: Task) -> Task:
    """The task at the start of an attempt. A state or logs that came with it are dropped."""
    record = as_request(task)
    record.state = State.INITIALIZING
    record.logs.add(start_time=now())
    return record


def as_request(record: Task) -> Task:
    task = copy(record)
    task.ClearField("state")
    task.ClearField("logs")
    return task


def note(record: Task, lines: Sequence[str]) -> None:
    """Add to `system_logs`. Each call has its own bound, so warnings never crowd out a cause."""
    system_logs = record.logs[-1].system_logs
    system_logs.extend(line[:_LINE_CHARS] for line in lines[:_LINES_PER_NOTE])
    if len(lines) > _LINES_PER_NOTE:
        system_logs.append(f"… and {len(lines) - _LINES_PER_NOTE} more.")


def fill_types(entries: Iterable[Input | Output], types: Mapping[str, FileType.ValueType]) -> None:
    """Give each entry the type that was found at its path, as TES asks of a server."""
    for entry in entries:
        entry.type = types.get(paths.normalise(entry.path), entry.type)


def report(record: Task) -> Task:
    """What may be shown of a record. Content, commands and environments may hold secrets."""
    shown = Task(
        id=record.id,
        name=record.name,
        state=record.state,
        inputs=record.inputs,
        outputs=record.outputs,
        logs=record.logs,
    )
    for source in shown.inputs:
        source.ClearField("content")
        source.url = urls.redact(source.url)
    for destination in shown.outputs:
        destination.url = urls.redact(destination.url)
    return shown
