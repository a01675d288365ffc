"""Sends a plan's outputs from its workspace to their stores."""

import stat
from collections.abc import Iterator
from functools import partial

from tesferry.documents.versions import RECEIPT_VERSION
from tesferry.errors import StorageError, quoted
from tesferry.files import paths, patterns
from tesferry.files.rooted import Root
from tesferry.storage import urls
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import PlannedOutput, StoragePlan
from tesferry.v1.receipt_pb2 import Export
from tesferry.v1.task_pb2 import FileType
from tesferry.v1.transfer_pb2 import FileResult
from tesferry_transfer.filesystem.listed_names import check_found_path
from tesferry_transfer.filesystem.source import Source
from tesferry_transfer.scheduling.call import Call
from tesferry_transfer.scheduling.jobs import Claims, Job, Step, mismatch
from tesferry_transfer.scheduling.retries import retry
from tesferry_transfer.stores.selection import Stores

# The directories above a file in the walk, by device and inode. Meeting one again is a loop.
Ancestors = frozenset[tuple[int, int]]


class Publisher:
    """Links are followed inside the workspace, and what they lead to is published."""

    def __init__(
        self, plan: StoragePlan, workspace: Root, stores: Stores, call: Call, *, lenient: bool
    ) -> None:
        self._plan = plan
        self._workspace = workspace
        self._stores = stores
        self._call = call
        self._lenient = lenient
        self._claims = Claims()

    def jobs(self) -> Iterator[Job]:
        for entry in self._plan.outputs:
            work = self._pattern if entry.path_prefix else self._output
            yield Job(partial(work, entry), entry.index, entry.path, entry.url)

    def _output(self, entry: PlannedOutput, job: Job) -> Iterator[Step]:
        try:
            is_directory = stat.S_ISDIR(self._workspace.stat(job.path).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            yield self._missing(job)
            return
        found = FileType.DIRECTORY if is_directory else FileType.FILE
        if not is_directory and urls.names_directory(job.url):
            job.url = urls.child(job.url, job.path.rpartition("/")[2])
        result = job.result(found) if is_directory else self._send(job)
        if result:
            result.warning = mismatch(job.path, entry.type, found)
            yield result
        if is_directory:
            yield from self._directory(frozenset(), job)

    def _missing(self, job: Job) -> FileResult:
        if self._lenient:
            result = job.result()
            result.warning = f"{quoted(job.path)} was not produced, and is skipped."
            return result
        remedy = (
            "Its wildcards are taken literally; set path_prefix to make it a pattern."
            if patterns.has_wildcard(job.path)
            else "If it is optional, set MissingOutputs to warn."
        )
        return job.failed(StorageError(Reason.REASON_NOT_FOUND, f"it was not produced. {remedy}"))

    def _pattern(self, entry: PlannedOutput, job: Job) -> Iterator[Step]:
        from tesferry_transfer.outputs import (
            wildcards,
        )  # Slow to import, and few tasks have a pattern.

        found = wildcards.matches(self._workspace, entry.path, self._call)
        if not found:
            result = job.result()
            result.warning = f"nothing matches {quoted(job.path)}."
            yield result
        work = partial(self._found, frozenset())
        for path in found:
            name = paths.below(path, entry.path_prefix)
            match = Job(work, job.index, path, urls.child(job.url, name or ""))
            if name is None:
                problem = f"it is outside path_prefix {quoted(entry.path_prefix)}. Shorten that."
                yield match.failed(StorageError(Reason.REASON_INVALID_TASK, problem))
            else:
                yield match

    def _found(self, above: Ancestors, job: Job) -> Iterator[Step]:
        """Something that may be a directory."""
        check_found_path(job.path)
        if stat.S_ISDIR(self._workspace.stat(job.path).st_mode):
            yield from self._directory(above, job)
        else:
            yield from self._file(job)

    def _directory(self, above: Ancestors, job: Job) -> Iterator[Step]:
        status = self._workspace.stat(job.path)
        if (identity := (status.st_dev, status.st_ino)) in above:
            raise StorageError(
                Reason.REASON_UNSAFE_PATH, "it leads back to a directory above it. Remove the link."
            )
        listing = self._workspace.list(job.path)
        if not listing:
            store = self._stores.for_output(job.url)
            job.route = store.route
            retry(self._call, job.route, partial(store.make_directory, job.url))
        as_file, as_found = self._file, partial(self._found, above | {identity})
        for name, kind in listing:
            work = as_file if kind == stat.S_IFREG else as_found
            yield Job(work, job.index, paths.join(job.path, name), urls.child(job.url, name))

    def _file(self, job: Job) -> Iterator[Step]:
        check_found_path(job.path)
        if result := self._send(job):
            yield result

    def _send(self, job: Job) -> FileResult | None:
        """None if another entry of the task covers the same file."""
        if not self._claims.take(urls.identity(job.url), job.path):
            return None
        store = self._stores.for_output(job.url)
        job.route = store.route

        def write() -> tuple[int, Export | None]:
            with Source(self._workspace, job.path, self._call) as source:
                return source.size, store.write(job.url, source)

        size, export = retry(self._call, job.route, write)
        result = job.result(FileType.FILE, size)
        receipt = result.receipt
        receipt.version, receipt.index, receipt.size_bytes = RECEIPT_VERSION, job.index, size
        receipt.path, receipt.url = result.path, result.url
        if export:
            receipt.export.CopyFrom(export)
        return result
