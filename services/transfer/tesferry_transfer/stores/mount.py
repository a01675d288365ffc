"""Part of a bucket, seen through a mount, and quick questions to the bucket behind it."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import TypeVar

from tesferry import limits
from tesferry.errors import StorageError
from tesferry.files.digests import Digester
from tesferry.files.rooted import Root
from tesferry.process.cancellation import CancelToken
from tesferry.process.clock import Backoff
from tesferry.storage import routes, urls
from tesferry.v1.config_pb2 import PublishMode, VerifyLevel
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import S3ReadMount, S3WriteMount
from tesferry.v1.receipt_pb2 import Export
from tesferry.v1.transfer_pb2 import Route
from tesferry_transfer.filesystem.source import Source
from tesferry_transfer.filesystem.temporary_files import AlreadyExistsError
from tesferry_transfer.scheduling.call import Call
from tesferry_transfer.stores.base import LastWrite, Page, Written
from tesferry_transfer.stores.directory import DirectoryStore
from tesferry_transfer.stores.s3.errors import S3Error
from tesferry_transfer.stores.s3.store import ObjectState, S3Store

T = TypeVar("T")

_RETRY_SECONDS = 1
# After a failure that is not about one key, so that each file does not wait for it in turn.
_PAUSE_SECONDS = 30


class NoState(StrEnum):
    """Why the bucket did not describe an object. The values are an input's evidence."""

    MISSING = "not in the bucket"
    REFUSED = "bucket refused"
    SILENT = "bucket did not answer"


# By their names below the listed directory.
BucketListing = dict[str, ObjectState]


class BucketProbe:
    """One call's quick questions to the bucket behind a mount. A task goes on without answers.

    `store_for` gives a URL's S3 API.
    """

    def __init__(self, store_for: Callable[[str], S3Store], cancel: CancelToken) -> None:
        self.store_for = store_for
        # Set once an ETag that looks like an MD5 has proved to be none.
        self.has_opaque_etags = False
        # Whether the store itself has refused. Without any keys, it is never asked.
        self.has_refused = False
        self._cancel = cancel
        self._paused_until, self._pause_cause = 0.0, NoState.SILENT

    def describe(self, url: str) -> ObjectState | NoState:
        return self._ask(lambda: self.store_for(url).describe(url))

    def list(self, url: str) -> BucketListing | None:
        """Every object below a directory, or None if the bucket does not give them all."""

        def page_at(cursor: str) -> tuple[BucketListing, str]:
            return self.store_for(url).describe_page(url, cursor)

        listing: BucketListing = {}
        cursor = ""
        while not isinstance(page := self._ask(partial(page_at, cursor)), NoState):
            listing |= page[0]
            if not (cursor := page[1]) or len(listing) > limits.FILES_PER_CALL:
                return listing
        return None

    def _ask(self, request: Callable[[], T]) -> T | NoState:
        if time.monotonic() < self._paused_until:
            return self._pause_cause
        try:
            return Backoff(0.1, 0.5).retry(request, _is_transient, _RETRY_SECONDS, self._cancel)
        except StorageError as error:
            if error.reason == Reason.REASON_NOT_FOUND:
                return NoState.MISSING
            cause = NoState.SILENT if error.retryable else NoState.REFUSED
            self.has_refused |= isinstance(error, S3Error) and not error.retryable
            if error.retryable or not isinstance(error, S3Error):
                self._pause_cause, self._paused_until = cause, time.monotonic() + _PAUSE_SECONDS
            return cause


def _is_transient(error: Exception) -> bool:
    return isinstance(error, StorageError) and error.retryable


class MountStore(DirectoryStore):
    """A mounted route as a store. `bucket` asks the S3 API, since the mount may lag.

    Inputs are to be compared with its answers if `is_checked` is set.
    """

    route = Route.ROUTE_MOUNT

    def __init__(
        self, mount: S3ReadMount | S3WriteMount, root: Root, call: Call, bucket: BucketProbe
    ) -> None:
        direct = (
            isinstance(mount, S3WriteMount) and mount.publish == PublishMode.PUBLISH_MODE_DIRECT
        )
        super().__init__(root, call, direct=direct)
        self._mount = mount
        self.bucket = bucket
        self.is_checked = isinstance(mount, S3ReadMount) and (
            mount.check_size or not mount.HasField("check_size")
        )

    def path_of(self, url: str) -> str:
        name = routes.name_on_mount(self._mount, urls.s3_object(url).key)
        if not routes.is_plain_key(name):
            raise StorageError(
                Reason.REASON_UNSAFE_PATH,
                "a key on a mount may not hold `//` or a backslash, nor `.`, `..` or NUL, plain or "
                "percent-encoded. Use another key.",
            )
        return name

    def is_plain_name(self, name: str) -> bool:
        return "%" not in name and "\\" not in name

    def list(self, url: str, cursor: str = "") -> Page:
        page = super().list(url, cursor)
        if not (page.entries or cursor or self.path_of(url)):
            raise StorageError(
                Reason.REASON_NOT_FOUND,
                "the mount is empty. Check that its driver is running, and shows this prefix.",
            )
        return page

    def write(self, url: str, source: Source, *, replace: bool = True) -> Written:
        self.path_of(url)  # An unsafe key is refused, whichever way the file would go.
        if (self.is_direct or not replace) and isinstance(self.bucket.describe(url), ObjectState):
            if not replace:
                raise AlreadyExistsError
            if written := self._replace_through_api(url, source):
                return written
        export = self.export_of(url, source)
        self.copy(url, source, replace=replace)
        self.start_deadlines([export])
        return Written(export=export)

    def last_write(self, url: str) -> LastWrite | None:
        """The later of the mount's and the bucket's, since either may be behind the other."""
        writes, state = [], self.bucket.describe(url)
        if state is NoState.SILENT:
            raise StorageError(
                Reason.REASON_UNAVAILABLE,
                "the bucket does not say when the object was written.",
                remedy="Check that it is up and reachable.",
            )
        with suppress(FileNotFoundError):
            writes.append(super().last_write(url))
        if isinstance(state, ObjectState):
            if not state.modified_ns:
                return None
            writes.append(LastWrite(self.bucket.store_for(url), state.modified_ns + 10**9))
        return max(filter(None, writes), key=lambda each: each.latest_ns, default=None)

    def export_of(self, url: str, source: Source) -> Export:
        export = Export()
        source.digest = self.describe_export(export, url, source.size, source.scan())
        self.start_deadlines([export])
        return export

    def describe_export(self, export: Export, url: str, size: int, chunks: Iterable[bytes]) -> str:
        """Fill in all but the times, and return `FileResult.digest`. A size needs no reading."""
        mount = self._mount
        assert isinstance(mount, S3WriteMount)
        export.endpoint, export.bucket, export.verify = mount.endpoint, mount.bucket, mount.verify
        export.key = urls.s3_object(url).key
        if mount.verify == VerifyLevel.VERIFY_LEVEL_SIZE:
            export.digest.size_bytes = size
            return ""
        digester = Digester(size)
        for chunk in chunks:
            digester.update(chunk)
        digester.fill(export.digest)
        return f"crc64nvme:{digester.crc.value:016x}"

    def start_deadlines(self, exports: Iterable[Export]) -> None:
        assert isinstance(self._mount, S3WriteMount)
        now, times = time.time_ns(), Export()
        times.write_time.FromNanoseconds(now)
        times.deadline.FromNanoseconds(now + self._mount.timeout.ToNanoseconds())
        for export in exports:
            export.write_time.CopyFrom(times.write_time)
            export.deadline.CopyFrom(times.deadline)

    def _replace_through_api(self, url: str, source: Source) -> Written | None:
        """A direct write that is killed destroys the older object, and an upload does not.

        None if the credentials may not upload.
        """
        try:
            return self.bucket.store_for(url).write(url, source)
        except StorageError as error:
            if error.reason != Reason.REASON_ACCESS_DENIED:
                raise
            return None
