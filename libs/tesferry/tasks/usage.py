"""What a task's executors have used: recording it, adding it up, and telling it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tesferry import engines
from tesferry.durations import moment
from tesferry.limits import GIB, MIB
from tesferry.tasks.task_limits import RAM_FIELD, Limits, cores_of, memory_bytes
from tesferry.v1.events_pb2 import Event, EventKind
from tesferry.v1.planner_pb2 import TaskTrace, Usage
from tesferry.v1.task_pb2 import State, Task, TaskLog

# A task asked for far too much if it used less than this part.
_FAR_TOO_MUCH = 1 / 4
_ENGINES_DEFAULT_GB = 2.2
_SECONDS_TO_JUDGE_CORES = 10


class Comparison(NamedTuple):
    """What a task asked for of one resource, and what it used, for people. Each may be empty."""

    resource: str
    asked: str
    used: str
    advice: str = ""


def record(trace: TaskTrace, index: int, seen: Usage) -> None:
    """Raise each figure of an executor to that of `seen`. None ever falls."""
    while len(trace.usage) <= index:
        trace.usage.add()
    known = trace.usage[index]
    for field, amount in seen.ListFields():
        setattr(known, field.name, max(amount, getattr(known, field.name)))


def total(trace: TaskTrace) -> Usage:
    """The task's figures. Each is absent unless it was measured for some executor."""
    task = Usage()
    for executor in trace.usage:
        for field, amount in executor.ListFields():
            so_far = getattr(task, field.name)
            adds_up = field.name == "cpu_time_ms"
            setattr(task, field.name, so_far + amount if adds_up else max(so_far, amount))
    return task


def write_metadata(log: TaskLog, trace: TaskTrace) -> None:
    """The fields of Usage have the names that Sprocket reads."""
    log.metadata.update({field.name: str(amount) for field, amount in total(trace).ListFields()})
    if trace.node:
        log.metadata["node"] = trace.node


def comparisons(task: Task, trace: TaskTrace) -> Iterator[Comparison]:
    """One for each figure that was measured. Only a task that succeeded is advised to ask less."""
    asked, used = task.resources, total(trace)
    runs = [run for log in task.logs[-1:] for run in log.logs]
    has_succeeded = task.state == State.COMPLETE and not trace.step_exit_code
    if used.HasField("peak_memory_bytes"):
        asked_bytes, peak, advice = memory_bytes(asked.ram_gb), used.peak_memory_bytes, ""
        may_be_default = engines.recognise(task) and asked.ram_gb < _ENGINES_DEFAULT_GB
        is_far_more = asked_bytes >= GIB and peak < asked_bytes * _FAR_TOO_MUCH
        if has_succeeded and is_far_more and not may_be_default:
            enough = math.ceil(max(peak * 1.5 / GIB, 0.25) * 4) / 4
            advice = f"It asked for far too much memory. A ram_gb of {enough:g} would have done."
        at_most = f"{format_bytes(peak)} at most"
        yield Comparison(
            "memory", format_bytes(asked_bytes) if asked_bytes else "", at_most, advice
        )
    seconds = sum((moment(run.end_time) - moment(run.start_time)).total_seconds() for run in runs)
    if used.HasField("cpu_time_ms") and seconds > 0:
        cores, busy, advice = cores_of(task), used.cpu_time_ms / 1000 / seconds, ""
        is_far_more = cores > 1 and busy < cores * _FAR_TOO_MUCH
        if has_succeeded and is_far_more and seconds >= _SECONDS_TO_JUDGE_CORES:
            advice = (
                "It asked for far more cores than it kept busy. With fewer it may start sooner."
            )
        average = f"{busy:.2f} on average, {used.cpu_time_ms / 1000:,.1f} s of CPU time"
        yield Comparison("cores", f"{cores:g}" if cores else "", average, advice)
    if used.HasField("disk_used_bytes"):
        asked_disk = f"{asked.disk_gb:g} GB" if asked.disk_gb else ""
        yield Comparison("disk", asked_disk, format_bytes(used.disk_used_bytes))


def memory_kill(field: str, limits: Limits, used: Usage, job_bytes: int) -> Event:
    """The event that a process of the executor `field` was killed for lack of memory.

    `job_bytes` is what the Slurm job around it may use, or 0 if there is none.
    """
    if limits.memory_source == RAM_FIELD:
        cause = f"it asked for {format_bytes(limits.memory_bytes)}"
        remedy = f"Ask for more with {RAM_FIELD}."
    elif job_bytes and not 0 < limits.memory_bytes < job_bytes:
        cause = f"it shares its Slurm job's {format_bytes(job_bytes)} with the worker"
        remedy = f"Ask for more with {RAM_FIELD}, or set Executors.Default.RamGb."
    elif limits.memory_bytes:
        cause = f"{limits.memory_source} allows {format_bytes(limits.memory_bytes)}"
        remedy = "Have it use less, or ask the operator to raise that."
    else:
        reserved = limits.reserved_memory_bytes
        cause = "its node had none left; it asked for "
        cause += format_bytes(reserved) if reserved else "none"
        remedy = f"Ask for what it needs with {RAM_FIELD}, so that fewer tasks run beside it."
    if used.peak_memory_bytes:
        cause += f", and had used {format_bytes(used.peak_memory_bytes)}"
    return Event(kind=EventKind.EVENT_KIND_OUT_OF_MEMORY, subject=field, cause=cause, remedy=remedy)


def format_bytes(size: float) -> str:
    """A size for people to read, such as `12 B`, `103 MiB` or `8.0 GiB`."""
    if size >= GIB:
        return f"{size / GIB:.1f} GiB"
    if size >= MIB:
        return f"{size / MIB:.0f} MiB"
    return f"{size / 1024:.0f} KiB" if size >= 1024 else f"{size:.0f} B"
