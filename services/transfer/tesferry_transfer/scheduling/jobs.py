"""The unit of work of staging and publishing: one file or directory."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tesferry.errors import InvalidError, TesferryError, failure, quoted
from tesferry.storage import urls
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.task_pb2 import FileType
from tesferry.v1.transfer_pb2 import CacheUse, FileResult, Route

Step: TypeAlias = "FileResult | Job"
Steps: TypeAlias = Iterator[Step]


@dataclass(slots=True)
class Item:
    """A file or directory, as results name it. `index` is that of its entry in the task."""

    index: int
    path: str
    url: str
    route: Route.ValueType = Route.ROUTE_UNSPECIFIED
    cache: CacheUse.ValueType = CacheUse.CACHE_USE_UNSPECIFIED

    def child(self, name: str) -> "Item":
        path = f"{self.path.rstrip('/')}/{name}"
        return Item(self.index, path, urls.child(self.url, name), self.route)

    def result(
        self, kind: FileType.ValueType = FileType.FILE_TYPE_UNSPECIFIED, size: int = 0
    ) -> FileResult:
        return FileResult(
            index=self.index,
            path=_printable(self.path),
            url=_printable(urls.redact(self.url)),
            type=kind,
            size_bytes=size,
            route=self.route,
            cache=self.cache,
        )

    def failed(self, error: TesferryError) -> FileResult:
        url = f" ({quoted(urls.redact(self.url))})" if self.url else ""
        result = self.result()
        result.failure.CopyFrom(
            failure(error.reason, f"{quoted(self.path)}{url}: {error}", retryable=error.retryable)
        )
        return result


class Job(NamedTuple):
    """Work on one item: a generator, not yet started, of results and further jobs.

    A job never waits for another, so any number of calls can share a few threads. An error ends
    it with a failed result that names the item.
    """

    item: Item
    steps: Steps


class Claims:
    """Gives each destination to one source."""

    def __init__(self) -> None:
        self._sources: dict[str, str] = {}
        self._lock = threading.Lock()

    def take(self, destination: str, source: str) -> bool:
        """False if this source already has it. Raises if another does."""
        with self._lock:
            holder = self._sources.get(destination)
            if holder is None:
                self._sources[destination] = source
        if holder not in (None, source):
            raise InvalidError(
                Reason.REASON_CONFLICT,
                f"{quoted(urls.redact(holder) or 'inline content')} has the same destination. "
                "Give one of them another.",
            )
        return holder is None


def type_warning(path: str, declared: FileType.ValueType, found: FileType.ValueType) -> str:
    """The warning for an entry whose declared type is wrong, or ""."""
    if declared in (FileType.FILE_TYPE_UNSPECIFIED, found):
        return ""
    return (
        f"{quoted(path)} has type {FileType.Name(declared)}, but is a "
        f"{FileType.Name(found).lower()}, and was copied as one."
    )


def _printable(text: str) -> str:
    """Protobuf strings are UTF-8, which a file's name need not be."""
    return text.encode(errors="backslashreplace").decode()
