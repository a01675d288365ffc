"""The line from which TESK's taskmaster builds a task's output log."""

import heapq
import json
from collections.abc import Iterable
from typing import NamedTuple

_MARKER = "TESK_OUTPUT_FILE_LOGS"
_MOST_BYTES = 100_000
_MOST_FILES = _MOST_BYTES // len('{"output":0,"relative":"","size_bytes":"0"}')


class Published(NamedTuple):
    """One file. `match` is the output or wildcard match that it is, or lies `below`."""

    match: str
    below: str
    relative: str
    size: int


class Report:
    """The taskmaster drops the whole list for one extra key, or a size that is not a string."""

    def __init__(self) -> None:
        self._records: list[str] = []
        self._size = len("[")

    def add(self, index: int, files: Iterable[Published]) -> None:
        """Use up `files`, and keep those that still fit in the line."""
        for file in heapq.nsmallest(_MOST_FILES, files, key=_walk_order):
            fields = {"output": index, "relative": file.relative, "size_bytes": str(file.size)}
            record = json.dumps(fields, separators=(",", ":"))
            self._size += len(record) + 1
            if self._size <= _MOST_BYTES:
                self._records.append(record)

    def line(self) -> str:
        return f"{_MARKER} [{','.join(self._records)}]"


def _walk_order(file: Published) -> tuple[str, list[str], str]:
    """Matches by name, and in each directory its files before its subdirectories."""
    *directories, name = file.below.split("/")
    return file.match, directories, name
