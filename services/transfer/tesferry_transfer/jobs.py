"""Runs a call's jobs on the shared threads, and reports their results in batches."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import TypeAlias

from tesferry import limits, parts, urls
from tesferry.errors import InvalidError, TesferryError, failure, quoted
from tesferry.rooted import from_os_error
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.task_pb2 import FileType
from tesferry.v1.transfer_pb2 import FileResult, Progress, Route
from tesferry_transfer import metrics
from tesferry_transfer.call import Call

Step: TypeAlias = "FileResult | Job"

_REPORT_SECONDS = 0.1


@dataclass(slots=True)
class Job:
    """Work on one file or directory, which yields results and further jobs.

    A job never waits for another, so any number of calls can share a few threads. An error ends
    it with a failed result that names `path` and `url`.
    """

    work: Callable[["Job"], Iterable[Step]]
    index: int
    path: str
    url: str
    route: Route.ValueType = Route.ROUTE_UNSPECIFIED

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
        )

    def failed(self, error: TesferryError) -> FileResult:
        url = f" ({quoted(urls.redact(self.url))})" if self.url else ""
        result = self.result()
        result.failure.CopyFrom(
            failure(error.reason, f"{quoted(self.path)}{url}: {error}", retryable=error.retryable)
        )
        return result


@dataclass(frozen=True, slots=True)
class Report:
    results: list[FileResult]
    progress: Progress


class Schedule:
    """One call's jobs. `entries` is `inputs` or `outputs`, for naming fields.

    Jobs are taken depth first and only as threads fall free, and none is started while the reader
    of `run` is away, so neither a large tree nor a slow caller makes memory grow.
    """

    def __init__(self, call: Call, entries: str) -> None:
        self.files = self.failures = 0
        self._call = call
        self._entries = entries
        self._found = 0
        self._running = 0
        self._done: SimpleQueue[list[Step] | BaseException] = SimpleQueue()

    def run(self, jobs: Iterable[Job]) -> Generator[Report, None, None]:
        """When the iterator ends, however it ends, none of the jobs is running."""
        waiting = list(jobs)[::-1]
        self._found += len(waiting)
        results: list[FileResult] = []
        due = time.monotonic() + _REPORT_SECONDS
        try:
            while waiting or self._running:
                self._call.check()
                while waiting and self._running < self._call.capacity.concurrency:
                    self._call.capacity.files.submit(self._work, waiting.pop())
                    self._running += 1
                self._collect(waiting, results)
                if time.monotonic() >= due or not (waiting or self._running):
                    yield from self._reports(results, len(waiting))
                    results, due = [], time.monotonic() + _REPORT_SECONDS
        except BaseException:
            self._call.cancel()
            for _ in range(self._running):
                self._done.get()
            raise

    def progress(self, waiting: int = 0) -> Progress:
        done = self.files + self.failures
        found = done + waiting + self._running
        return Progress(files_done=done, files_found=found, bytes_moved=self._call.bytes_moved)

    def _work(self, job: Job) -> None:
        steps: list[Step] = []
        try:
            self._call.check()
            steps.extend(job.work(job))
        except TesferryError as error:
            steps.append(job.failed(error))
        except OSError as error:
            steps.append(job.failed(from_os_error(error)))
        except BaseException as defect:
            self._done.put(defect)
            return
        self._done.put(steps)

    def _collect(self, waiting: list[Job], results: list[FileResult]) -> None:
        try:
            steps = self._done.get(timeout=_REPORT_SECONDS)
        except Empty:
            return
        self._running -= 1
        if isinstance(steps, BaseException):
            raise steps
        results += [step for step in steps if isinstance(step, FileResult)]
        jobs = [step for step in reversed(steps) if isinstance(step, Job)]
        waiting += jobs
        self._found += len(jobs)
        if self._found > limits.FILES_PER_CALL:
            raise InvalidError(
                Reason.REASON_LIMIT_EXCEEDED,
                f"hold more than {limits.FILES_PER_CALL} files and directories. Split the task, "
                "or pack the files into an archive.",
                field=self._entries,
            )

    def _reports(self, results: list[FileResult], waiting: int) -> Iterator[Report]:
        self._count(results)
        for batch in parts.batches(results) if results else [[]]:
            yield Report(batch, self.progress(waiting))

    def _count(self, results: list[FileResult]) -> None:
        files: Counter[Route.ValueType] = Counter()
        sizes: Counter[Route.ValueType] = Counter()
        for result in results:
            if result.HasField("failure"):
                self._count_failure(result)
            elif result.type == FileType.FILE:
                files[result.route] += 1
                sizes[result.route] += result.size_bytes
            if result.warning:
                result.warning = f"{self._entries}[{result.index}]: {result.warning}"
        self.files += files.total()
        for route in files:
            metrics.FILES.labels(metrics.store_label(route), self._entries).inc(files[route])
            metrics.BYTES.labels(metrics.store_label(route), self._entries).inc(sizes[route])

    def _count_failure(self, result: FileResult) -> None:
        self.failures += 1
        result.failure.field = f"{self._entries}[{result.index}]"
        store = metrics.store_label(result.route)
        reason = metrics.reason_label(result.failure.reason)
        metrics.ERRORS.labels(store, reason).inc()
        self._call.log.warning("file failed", reason=reason, cause=result.failure.message)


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


def mismatch(path: str, declared: FileType.ValueType, found: FileType.ValueType) -> str:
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
