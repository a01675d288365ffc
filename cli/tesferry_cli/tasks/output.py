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
                key, size = (index, stream, run["start_time"]), run[stream]["bytes"]
                new, tail = size - self._seen.get(key, 0), _as_written(run[stream]["text"], size)
                if new > 0:
                    self._seen[key] = size
                    text = tail[-new:].decode(errors="replace")
                    yield Chunk(index, stream, text, max(new - len(tail), 0))


def _as_written(text: str, size: int) -> bytes:
    """A report has U+FFFD for a byte that was not UTF-8, so that counts as one byte, unless the
    size shows otherwise."""
    encoded = text.encode()
    return encoded if len(encoded) == size else encoded.replace("\ufffd".encode(), b"\xff")
