"""Tasks and their reports as lines of text."""

import shlex
from collections.abc import Iterable, Iterator

from rich.filesize import decimal

from tesferry import durations
from tesferry_cli.tasks.gateway_client import Document
from tesferry_cli.terminal import last_lines, printable, table

_SHOWN_FILES = 20
_SHOWN_CHARS = 200


def task_table(tasks: Iterable[Document]) -> list[str]:
    rows = [
        (
            task["id"],
            task["state"],
            durations.between(task["creation_time"]),
            _shortened(task.get("name", "")),
        )
        for task in tasks
    ]
    return table([("ID", "STATE", "AGE", "NAME"), *rows])


def report_lines(report: Document) -> Iterator[str]:
    tags = ", ".join(f"{key}={value}" for key, value in report["tags"].items())
    facts = {
        "Task": report["id"],
        "Name": _shortened(report["name"]),
        "State": report["state"],
        "Summary": report["summary"],
        "Owner": f"{report['owner']}, team {report['team']}",
        "Created": f"{report['creation_time']}, {durations.between(report['creation_time'])} ago",
        "Tags": tags,
    }
    yield from table([(f"{name}:", fact) for name, fact in facts.items() if fact])
    yield from _section("Timeline", table(list(map(_step_row, report["timeline"]))))
    for index, executor in enumerate(report["executors"]):
        yield from _section(f"executors[{index}]", _executor_lines(executor, report))
    yield from _section("Inputs", _file_lines(report["inputs"]))
    yield from _section("Outputs", _file_lines(report["outputs"]))
    yield from _section("System log", map(printable, report["system_logs"]))


def _section(title: str, lines: Iterable[str]) -> list[str]:
    indented = [f"  {line}" for line in lines]
    return ["", title, *indented] if indented else []


def _step_row(step: Document) -> tuple[str, str]:
    took = durations.between(step["start_time"], step["end_time"])
    return step["step"], took if step["end_time"] else f"{took} so far"


def _executor_lines(executor: Document, report: Document) -> Iterator[str]:
    run, command = executor["run"], _shortened(shlex.join(executor["command"]))
    if executor["may_have_run"]:
        result = "none was recorded"
    elif not run:
        result = "not run" if report["end_time"] else "not started"
    elif run["exit_code"] is None:
        result = "stopped" if run["end_time"] else "running"
    else:
        result = f"exit code {run['exit_code']}"
    yield from table([("Image:", executor["image"]), ("Command:", command), ("Result:", result)])
    if run:
        yield from last_lines(run["stdout"]["text"], run["stderr"]["text"])


def _file_lines(listed: Document) -> Iterator[str]:
    files = listed["files"]
    rows = [
        (
            file["path"],
            "-" if file["size_bytes"] is None else decimal(file["size_bytes"]),
            file["route"] or "-",
            "hit" if file["is_cache_hit"] else "miss" if file["cache"] else "-",
            "failed" if file["failure"] else file["evidence"] or "-",
            file["url"],
        )
        for file in files[:_SHOWN_FILES]
    ]
    if rows:
        yield from table([("PATH", "SIZE", "ROUTE", "CACHE", "EVIDENCE", "URL"), *rows])
    if len(files) > _SHOWN_FILES:
        yield f"… and more. --json has {'the first' if listed['has_more'] else 'all'} {len(files)}."


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}…"
