"""Following executors' output, of which each report has only the end."""

import json
import sys
from collections.abc import Iterator
from typing import NamedTuple

import click

from tesferry_cli.tasks.gateway_client import Document
from tesferry_cli.terminal import printable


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


class OutputPrinter:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._is_mid_line = False

    def show(self, chunk: Chunk) -> None:
        """Each stream goes to its own, and unchanged unless that is a terminal."""
        if self._as_json:
            click.echo(json.dumps(chunk._asdict()))
            return
        if chunk.skipped_bytes:
            source = f"executors[{chunk.executor}].{chunk.stream}"
            self.tell(f"{chunk.skipped_bytes} bytes of {source} are left out here.")
        stream = getattr(sys, chunk.stream)
        text = printable(chunk.text, keep="\t\n\r") if stream.isatty() else chunk.text
        if text and (stream is sys.stderr or stream.isatty()):
            self._is_mid_line = not text.endswith("\n")
        click.echo(text.encode(), stream, nl=False)

    def tell(self, line: str) -> None:
        """On a line of its own in stderr, even if an executor has not finished its line there."""
        start, self._is_mid_line = "\n" if self._is_mid_line else "", False
        click.echo(f"{start}tesferry: {printable(line)}", err=True)


def _as_written(text: str, size: int) -> bytes:
    """A report has U+FFFD for a byte that was not UTF-8, so that counts as one byte, unless the
    size shows otherwise."""
    encoded = text.encode()
    return encoded if len(encoded) == size else encoded.replace("\ufffd".encode(), b"\xff")
