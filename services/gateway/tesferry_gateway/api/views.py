"""A task as JSON: TES's three views, and what only its owner may see."""

from enum import StrEnum
from typing import Any

from tesferry import task_document
from tesferry.storage import urls
from tesferry.v1.task_pb2 import State, Task
from tesferry_gateway.redaction import redact_urls

Document = dict[str, Any]


class View(StrEnum):
    MINIMAL = "MINIMAL"
    BASIC = "BASIC"
    FULL = "FULL"


def in_view(task: Task, view: View, *, for_owner: bool) -> Document:
    """Only fields that were sent or that TES requires: py-tes raises on any that it lacks."""
    if view is View.MINIMAL:
        return {"id": task.id, "state": State.Name(task.state)}
    document = task_document(task)
    for executor in document.get("executors", ()):
        executor.setdefault("image", "")
    for attempt in document.get("logs", ()):
        # TES and Sprocket require an exit code, which an executor that still runs does not have.
        attempt["logs"] = [log for log in attempt["logs"] if "exit_code" in log]
    if view is View.BASIC:
        _remove(document, "inputs", "content")
        _remove(document, "logs", "system_logs")
        for attempt in document.get("logs", ()):
            _remove(attempt, "logs", "stdout", "stderr")
    return document if for_owner else _without_secrets(document)


def _without_secrets(document: Document) -> Document:
    _remove(document, "inputs", "content")
    _remove(document, "executors", "env")
    for entry in (*document.get("inputs", ()), *document.get("outputs", ())):
        if "url" in entry:  # Whole, since a password may hold a space or a quote.
            entry["url"] = urls.redact(entry["url"])
    redacted: Document = redact_urls(document)
    return redacted


def _remove(parent: Document, entries: str, *fields: str) -> None:
    for entry in parent.get(entries, ()):
        for field in fields:
            entry.pop(field, None)
