"""Sends a plan's outputs from its workspace to their stores."""

import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from tesferry.errors import StorageError, from_os_error, quoted
from tesferry.files import paths, patterns
from tesferry.files.rooted import Root, require_regular
from tesferry.storage import urls
from tesferry.v1.config_pb2 import MissingOutputs
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import PatternRules, PlannedOutput, StoragePlan
from tesferry.v1.receipt_pb2 import Export
from tesferry.v1.task_pb2 import FILE, FileType
from tesferry.v1.transfer_pb2 import FileResult, Route
from tesferry_transfer.cache.input_cache import TaskCache
from tesferry_transfer.cache.outputs import OutputSource
from tesferry_transfer.filesystem.source import Source, plausible_time
from tesferry_transfer.filesystem.temporary_files import AlreadyExistsError
from tesferry_transfer.filesystem.workspaces import check_found_path, refuse_mount_point
from tesferry_transfer.outputs.republishing import holds_same_bytes, write_unless_modified
from tesferry_transfer.scheduling.call import Call
from tesferry_transfer.scheduling.jobs import (
    Batch,
    BatchTurn,
    Claims,
    Item,
    Job,
    Step,
    Steps,
    type_warning,
)
from tesferry_transfer.stores.base import Store
from tesferry_transfer.stores.directory import DirectoryStore
from tesferry_transfer.stores.mount import MountStore
from tesferry_transfer.stores.selection import Stores
from tesferry_transfer.stores.small_files import Copy, copy_small_files

if TYPE_CHECKING:
    from tesferry_transfer.encryption.transform import Transform

# The directories above a file in the walk, by device and inode. Meeting one again is a loop.
Ancestors = frozenset[tuple[int, int]]


class Publisher:
    """Makes a plan's output jobs. For a link inside the workspace, its target is published.

    After an executor has failed, a file may be incomplete, so only stdout and stderr replace
    anything. Any other file whose URL is taken is withheld.
    """

    def __init__(
        self,
        plan: StoragePlan,
        workspace: Root,
        stores: Stores,
        call: Call,
        cache: TaskCache | None,
        crypt4gh: "Transform | None",
        *,
        executor_failed: bool,
        streams_only: bool,
        unmodified_since: datetime | None,
    ) -> None:
        self._plan = plan
        self._workspace = workspace
        self._stores = stores
        self._call = call
        self._crypt4gh = crypt4gh
        self._executor_failed = executor_failed
        self._has_failed = executor_failed or plan.step_failed
        self._cache = None if self._has_failed else cache  # No next step will read its outputs.
        self._policy = (
            MissingOutputs.MISSING_OUTPUTS_WARN if self._has_failed else plan.missing_outputs
        )
        self._inputs = {entry.path for entry in plan.inputs}
        self._streams = set(plan.streams)
        self._streams_only = streams_only
        self._unmodified_since = unmodified_since
        self._claims = Claims()
        self._first_in_directory: dict[str, Item] = {}

    def jobs(self) -> Iterator[Job]:
        for entry in self._plan.outputs:
            item = Item(entry.index, entry.path, entry.url)
            publish = self._publish_pattern if entry.path_prefix else self._publish_output
            if self._is_wanted(entry.path_prefix or entry.path):
                yield Job(item, publish(entry, item))

    def final_jobs(self) -> Iterator[Job]:
        """No verifier looks at the shared volume, so check that its directories stayed in place."""
        for item in self._first_in_directory.values():
            yield Job(item, self._confirm(item))

    def _is_wanted(self, path: str) -> bool:
        return not self._streams_only or any(paths.contains(path, each) for each in self._streams)

    def _confirm(self, item: Item) -> Steps:
        try:
            self._call.retrier.run(item.route, self._store_for(item).stat, item.url)
        except StorageError as error:
            if error.reason != Reason.REASON_NOT_FOUND:
                raise
            problem = (
                "it was published, but it or its directory has since been moved away. Leave the "
                "destination in place until the task has ended."
            )
            yield item.failed(StorageError(Reason.REASON_CONFLICT, problem, retryable=True))

    def _publish_output(self, entry: PlannedOutput, item: Item) -> Steps:
        try:
            is_directory = self._leads_to_directory(item.path, frozenset())
        except (FileNotFoundError, NotADirectoryError):
            if not entry.is_implied:
                yield self._missing(item)
            return
        except StorageError as error:
            if not self._has_failed or error.reason != Reason.REASON_UNSAFE_PATH:
                raise
            yield self._unreadable(item, error)
            return
        found = FileType.DIRECTORY if is_directory else FileType.FILE
        if not is_directory and urls.names_directory(item.url):
            item.url = urls.child(item.url, item.path.rpartition("/")[2])
        result = item.result(found) if is_directory else self._send(item)
        if result:
            result.warning = result.warning or type_warning(item.path, entry.type, found)
            yield result
        if is_directory:
            yield from self._publish_directory(item, frozenset())

    def _missing(self, item: Item) -> FileResult:
        if self._policy == MissingOutputs.MISSING_OUTPUTS_WARN:
            return item.skipped(f"{quoted(item.path)} was not produced, and is skipped.")
        remedy = (
            "Its wildcards are taken literally; set path_prefix to make it a pattern."
            if patterns.has_wildcard(item.path)
            else "Correct the task's command or this path, and submit it again. If the output is "
            "optional, set the backend parameter missing_outputs to warn."
        )
        return item.failed(StorageError(Reason.REASON_NOT_FOUND, f"it was not produced. {remedy}"))

    def _publish_pattern(self, entry: PlannedOutput, item: Item) -> Steps:
        # Slow to import, and few tasks have a pattern.
        from tesferry_transfer.outputs import wildcards

        workspace, cancel = self._workspace, self._call.cancel
        if entry.pattern_rules == PatternRules.PATTERN_RULES_NEXTFLOW:
            found = wildcards.nextflow_matches(workspace, entry.path, cancel, self._inputs)
        else:
            found = wildcards.matches(workspace, entry.path, cancel)
        if not found:
            yield item.skipped(f"nothing matches {quoted(item.path)}.")
        by_directory: defaultdict[str, dict[str, Job]] = defaultdict(dict)
        for path in filter(self._is_wanted, found):
            name = paths.below(path, entry.path_prefix)
            match = Item(item.index, path, urls.child(item.url, name or ""))
            if name is None:
                problem = f"it is outside path_prefix {quoted(entry.path_prefix)}. Shorten that."
                yield match.failed(StorageError(Reason.REASON_INVALID_TASK, problem))
            elif isinstance(step := self._step_for(match, frozenset()), Job) and name:
                below, _, last = name.rpartition("/")
                by_directory[below][last] = step
            else:
                yield step
        for below, jobs in by_directory.items():
            path, url = paths.join(entry.path_prefix, below), urls.child(item.url, below)
            yield self._batch(Item(item.index, path, url), list(jobs), jobs.__getitem__)

    def _publish_directory(self, item: Item, above: Ancestors) -> Steps:
        status = self._workspace.stat(item.path)
        above |= {(status.st_dev, status.st_ino)}
        if not (listing := self._workspace.list(item.path)):
            refuse_mount_point(status)
        files, steps = [], []
        for name, kind in listing:
            if not self._is_wanted(paths.join(item.path, name)):
                continue
            if kind == stat.S_IFREG:
                files.append(name)
            else:
                steps.append(self._step_for(item.child(name), above))
        store = self._store_for(item)
        self._call.retrier.run(item.route, store.begin_directory, item.url, status.st_mode)
        yield from steps
        if files:
            yield self._batch(item, files, partial(self._job_for_file, item))
        elif all(isinstance(step, FileResult) and step.warning for step in steps):
            self._call.retrier.run(item.route, store.make_directory, item.url)

    def _job_for_file(self, directory: Item, name: str) -> Job:
        child = directory.child(name)
        return Job(child, self._publish_file(child))

    def _batch(self, directory: Item, names: list[str], job_for: Callable[[str], Job]) -> Batch:
        """Its files are copied together if they go unchanged to a local directory."""
        is_plain = not (self._crypt4gh or self._executor_failed or self._unmodified_since)
        with suppress(StorageError):
            store = self._stores.for_output(directory.child(names[0]).url)
            if is_plain and isinstance(store, DirectoryStore) and not store.is_direct:
                return Batch(names, job_for, partial(self._copy_batch, store, directory, names[0]))
        return Batch(names, job_for)

    def _copy_batch(
        self, store: DirectoryStore, directory: Item, first: str, turn: BatchTurn
    ) -> dict[str, FileResult]:
        """Copy the small files whose names are free in the store."""
        directory.route = store.route

        def describe(name: str, status: os.stat_result, content: bytes) -> Copy | None:
            check_found_path((item := directory.child(name)).path)
            if self._workspace.is_bound(source, name) or not store.is_plain_name(name):
                return None
            with suppress(FileNotFoundError):
                os.stat(name, dir_fd=target.directory, follow_symlinks=False)
                return None
            if not content:
                refuse_mount_point(status)
            result = _with_receipt(item, len(content))
            if isinstance(store, MountStore):
                export = result.receipt.export
                result.digest = store.describe_export(export, item.url, len(content), [content])
            mtime_ns = plausible_time(status.st_mtime_ns, self._call.meter.began_ns)
            mode = status.st_mode & rights
            return Copy(mode, mtime_ns, urls.identity(item.url), item.path, result)

        with (
            self._workspace.locate(f"{directory.path}/.") as source,
            store.locate(directory.child(first).url, create=True) as target,
        ):
            rights = store.new_file_rights(target)
            results = copy_small_files(
                turn,
                describe,
                source=source,
                target=target,
                call=self._call,
                claims=self._claims,
                durable=True,
            )
        if isinstance(store, MountStore):
            store.start_deadlines(result.receipt.export for result in results.values())
        elif results:
            written = directory.child(next(iter(results)))
            self._first_in_directory.setdefault(written.url.rpartition("/")[0], written)
        return results

    def _step_for(self, item: Item, above: Ancestors) -> Step:
        """The job for something that a listing or a pattern found, or why it has none."""
        self._call.cancel.check()
        try:
            check_found_path(item.path)
        except StorageError as error:
            return item.failed(error)
        try:
            is_directory = self._leads_to_directory(item.path, above)
        except (StorageError, NotADirectoryError) as error:
            return self._unreadable(item, error)
        except OSError as error:
            return item.failed(from_os_error(error))
        steps = self._publish_directory(item, above) if is_directory else self._publish_file(item)
        return Job(item, steps)

    def _leads_to_directory(self, path: str, above: Ancestors) -> bool:
        """False for a file. Raises for a special file, or a link that leads nowhere safe."""
        status = self._workspace.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            require_regular(status)
            return False
        if (status.st_dev, status.st_ino) in above:
            raise StorageError(
                Reason.REASON_UNSAFE_PATH, "it leads back to a directory above it. Remove the link."
            )
        return True

    def _unreadable(self, item: Item, error: StorageError | OSError) -> FileResult:
        cause = from_os_error(error) if isinstance(error, OSError) else error
        if self._policy == MissingOutputs.MISSING_OUTPUTS_FAIL:
            message = f"{cause} To skip such entries, set MissingOutputs to warn."
            return item.failed(StorageError(cause.reason, message))
        return item.skipped(f"{quoted(item.path)} is skipped: {cause}")

    def _publish_file(self, item: Item) -> Steps:
        check_found_path(item.path)
        if result := self._send(item):
            yield result

    def _store_for(self, item: Item) -> Store:
        store = self._stores.for_output(item.url)
        item.route = store.route
        return store

    def _send(self, item: Item) -> FileResult | None:
        """None if another entry of the task covers the same file."""
        if not self._claims.take(urls.identity(item.url), item.path):
            return None
        store = self._store_for(item)
        replace = not self._executor_failed or item.path in self._streams

        def write() -> tuple[Source, Export | None]:
            with self._open(item) as source:
                if not source.status.st_size:
                    refuse_mount_point(source.status)
                if replace and (since := self._unmodified_since):
                    return source, write_unless_modified(store, item.url, source, since).export
                try:
                    return source, self._write(store, item, source, replace=replace)
                except AlreadyExistsError:
                    # An earlier try or call may have written it, and lost the answer.
                    if not holds_same_bytes(store, item.url, source):
                        raise
                    return source, store.export_of(item.url, source)

        try:
            sent, export = self._call.retrier.run(item.route, write)
        except AlreadyExistsError as error:
            return _withheld(item, error)
        if item.route == Route.ROUTE_FILE:
            self._first_in_directory.setdefault(item.url.rpartition("/")[0], item)
        result = _with_receipt(item, sent.size)
        result.digest = sent.digest
        if export:
            result.receipt.export.CopyFrom(export)
        return result

    def _open(self, item: Item) -> Source:
        """An encrypted output is no OutputSource, so its plain text never enters the cache."""
        if self._crypt4gh and (encrypted := self._crypt4gh.encrypted(self._workspace, item)):
            return encrypted
        kind = OutputSource if self._cache else Source
        return kind(self._workspace, item.path, self._call.meter)

    def _write(self, store: Store, item: Item, source: Source, *, replace: bool) -> Export | None:
        written = store.write(item.url, source, replace=replace)
        if self._cache and isinstance(source, OutputSource):
            self._cache.put_output(item, source, written)
        return written.export


def _with_receipt(item: Item, size: int) -> FileResult:
    result = item.result(FILE, size)
    receipt = result.receipt
    receipt.index, receipt.size_bytes = item.index, size
    receipt.path, receipt.url = result.path, result.url
    return result


def _withheld(item: Item, error: AlreadyExistsError) -> FileResult:
    result = item.result()
    result.withheld = True
    result.warning = (
        f"{quoted(result.path)} stays in the workspace, and is not published to "
        f"{quoted(result.url)}: an executor failed, and {error}"
    )
    return result
