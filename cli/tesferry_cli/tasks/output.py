"""Following executors' output, of which each report has only the end."""

from collections.abc import Iterator
from typing import NamedTuple

from tesferry_cli.tasks.gateway_client import Document


class Chunk(NamedTuple):
    executor: int
    stream: str
    text: str
    skipped_bytes: int
    """What was written before `text` and is no longer kept."""


class OutputFollower:
    def __init__(self) -> None:
        # By start time too, since a task that is tried again runs its executors again.
        self._seen: dict[tuple[int, str, str], int] = {}

    def new_in(self, report: Document) -> Iterator[Chunk]:
        for index, executor in enumerate(report["executors"]):
            for stream in ("stdout", "stderr") if (run := executor["run"]) else ():
                key, tail = (index, stream, run["start_time"]), _as_written(run[stream]["text"])
                new = run[stream]["bytes"] - self._seen.get(key, 0)
                if new > 0:
                    self._seen[key] = run[stream]["bytes"]
                    text = tail[-new:].decode(errors="replace")
                    yield Chunk(index, stream, text, max(new - len(tail), 0))


def _as_written(text: str) -> bytes:
    """A report has U+FFFD for a byte that was not UTF-8, so that must count as one byte."""
    return text.encode().replace("\ufffd".encode(), b"\xff")
