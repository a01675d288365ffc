"""A task as JSON: TES's three views, and what only its owner may see."""

import re
from enum import StrEnum
from typing import Any

from tesferry import task_document
from tesferry.storage import urls
from tesferry.v1.task_pb2 import State, Task

Document = dict[str, Any]

_SCHEME = "[a-z][a-z0-9]{0,15}://"
# Any scheme, since commands also name databases. A literal name is not redacted, so it must end
# where another URL starts, as in a list with commas.
_URL_IN_TEXT = re.compile(
    rf"""(?:{"|".join(urls.LITERAL_SCHEMES)})://(?:(?!{_SCHEME})[^\s"'])+|{_SCHEME}[^\s"']+""",
    re.IGNORECASE,
)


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


def redact_urls(value: Any) -> Any:
    """Engines repeat URLs in names, tags and commands, and tools print them."""
    match value:
        case str():
            return _URL_IN_TEXT.sub(lambda found: urls.redact(found[0]), value)
        case list():
            return [redact_urls(item) for item in value]
        case dict():
            return {key: redact_urls(item) for key, item in value.items()}
    return value


def mask_urls(text: str) -> str:
    """As `redact_urls`, but keeping the size in bytes, by which a follower finds its place."""

    def mask(found: re.Match[str]) -> str:
        size = len(found[0].encode())
        kept = urls.redact(found[0]).encode()[:size].decode(errors="ignore")
        return kept + "*" * (size - len(kept.encode()))

    return _URL_IN_TEXT.sub(mask, text)


def _remove(parent: Document, entries: str, *fields: str) -> None:
    for entry in parent.get(entries, ()):
        for field in fields:
            entry.pop(field, None)
