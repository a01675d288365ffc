"""Puts a plan's inputs in its workspace."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tesferry.errors import StorageError, from_os_error
from tesferry.files.rooted import Root
from tesferry.storage import urls
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import PlannedInput, StoragePlan
from tesferry.v1.task_pb2 import FileType
from tesferry.v1.transfer_pb2 import FileResult, Route
from tesferry_transfer.filesystem.listed_names import check_found_path
from tesferry_transfer.filesystem.source import Source, write_at
from tesferry_transfer.filesystem.temporary_files import TemporaryFile
from tesferry_transfer.inputs.download import Downloader
from tesferry_transfer.scheduling.call import Call
from tesferry_transfer.scheduling.jobs import Claims, Job, Step, mismatch
from tesferry_transfer.scheduling.retries import retry
from tesferry_transfer.stores.base import Entry, Store
from tesferry_transfer.stores.selection import Stores

# Executors run as any UID, so everything in a workspace is open to all. The workspace's own
# parent is what keeps other users out.
FILE_MODE = 0o666
DIRECTORY_MODE = EXECUTABLE_MODE = 0o777

# A key that may not be listed or read can still exist as the other kind.
_OTHER_KIND = (Reason.REASON_NOT_FOUND, Reason.REASON_WRONG_KIND, Reason.REASON_ACCESS_DENIED)
# This many of a page's files are kept back, to move while the next page is being listed.
_FILES_DURING_LISTING = 250


class Stager:
    def __init__(self, plan: StoragePlan, workspace: Root, stores: Stores, call: Call) -> None:
        self._plan = plan
        self._workspace = workspace
        self._stores = stores
        self._call = call
        self._bound = {bind.path for bind in plan.binds}
        self._claims = Claims()

    def jobs(self) -> Iterator[Job]:
        for entry in self._plan.inputs:
            yield Job(partial(self._input, entry), entry.index, entry.path, entry.url)

    def prepare_mounts(self) -> None:
        """Create what executors mount or expect, once the inputs have shown their kinds."""
        path = ""
        try:
            for path in self._plan.directories:
                self._workspace.make_directory(path, DIRECTORY_MODE)
            for path in self._bound:  # A link among the outputs may lead here.
                self._workspace.make_directory(path.rpartition("/")[0], DIRECTORY_MODE)
            for path in self._plan.empty_files:
                self._workspace.make_directory(path.rpartition("/")[0], DIRECTORY_MODE)
                os.close(self._workspace.open(path, os.O_WRONLY | os.O_CREAT, FILE_MODE))
        except OSError as error:
            raise from_os_error(error, path) from None

    def _input(self, entry: PlannedInput, job: Job) -> Iterator[Step]:
        if not entry.url:
            yield from self._inline(entry, job)
            return
        store, job.url = self._stores.for_input(entry.url)
        job.route = Route.ROUTE_BIND if entry.path in self._bound else store.route
        if job.route == Route.ROUTE_BIND and store.route != Route.ROUTE_MOUNT:
            raise StorageError(
                Reason.REASON_INVALID_CONFIG,
                "the plan binds it, but no read route applies. Give the transfer service the "
                "planner's GenericS3 Endpoint for this bucket.",
            )
        expected, other = partial(self._file, store), partial(self._directory, store, "")
        if entry.type == FileType.DIRECTORY:
            expected, other = other, expected
        try:
            yield from expected(job)
        except StorageError as error:
            if error.reason not in _OTHER_KIND:
                raise
            try:
                steps = list(other(job))
            except StorageError as second:
                raise second if error.reason == Reason.REASON_WRONG_KIND else error from None
            if entry.type and steps and isinstance(found := steps[0], FileResult):
                found.warning = mismatch(job.path, entry.type, found.type)
            yield from steps

    def _inline(self, entry: PlannedInput, job: Job) -> Iterator[Step]:
        job.route, content = Route.ROUTE_INLINE, entry.content.encode()
        if self._claims.take(job.path, ""):
            with self._replacing(job.path) as draft:
                write_at(draft.fd, content, 0)
            result = job.result(FileType.FILE, len(content))
            result.warning = mismatch(job.path, entry.type, FileType.FILE)
            yield result

    def _file(self, store: Store, job: Job) -> Iterator[Step]:
        if job.route == Route.ROUTE_BIND:
            yield job.result(
                FileType.FILE, retry(self._call, job.route, partial(_size, store, job))
            )
            return
        with self._replacing(job.path) as draft:
            download = Downloader(store, job.url, draft.fd, self._call)
            download.run()
            # Only now is it certain that this input is a file, and so claims its path.
            is_first = self._claims.take(job.path, urls.identity(job.url))
            draft.mode = EXECUTABLE_MODE if download.executable else FILE_MODE
        if is_first:
            yield job.result(FileType.FILE, download.size)

    def _directory(self, store: Store, cursor: str, job: Job) -> Iterator[Step]:
        page = retry(self._call, job.route, partial(store.list, job.url, cursor))
        if not cursor:
            yield from self._make_directory(job)
            yield job.result(FileType.DIRECTORY)
        copy = partial(self._file, store)
        children = [self._child(job, entry, copy) for entry in page.entries]
        yield from children[:-_FILES_DURING_LISTING]
        for following in page.cursors:
            yield replace(job, work=partial(self._directory, store, following))
        yield from children[-_FILES_DURING_LISTING:]

    def _child(self, job: Job, entry: Entry, copy: Callable[[Job], Iterator[Step]]) -> Step:
        path, url = f"{job.path.rstrip('/')}/{entry.name}", urls.child(job.url, entry.name)
        work = self._make_directory if entry.is_directory else copy
        child = Job(work, job.index, path, url, job.route)
        try:
            if entry.problem:
                raise entry.problem
            check_found_path(path)
        except StorageError as error:
            return child.failed(error)
        return child

    def _make_directory(self, job: Job) -> tuple[()]:
        if job.route != Route.ROUTE_BIND:
            self._workspace.make_directory(job.path, DIRECTORY_MODE)
        return ()

    @contextmanager
    def _replacing(self, path: str) -> Iterator[TemporaryFile]:
        with (
            self._workspace.locate(path, follow=False, parents=DIRECTORY_MODE) as place,
            self._call.drafts.replacing(place, FILE_MODE, durable=False) as draft,
        ):
            yield draft


def _size(store: Store, job: Job) -> int:
    with store.read(job.url) as source:
        assert isinstance(source, Source)
        return source.size
