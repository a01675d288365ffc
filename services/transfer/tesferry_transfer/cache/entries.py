"""One entry of the cache: its key, its record, and writing, reading and evicting it.

Everything here raises OSError, and blocks for as long as the filesystem does. Keys are stored, so a
change to them makes every entry a miss.
"""

import fcntl
import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, Self

import structlog
from prometheus_client import Counter

from tesferry.errors import from_os_error
from tesferry.files.crc import Crc
from tesferry.files.locks import try_lock
from tesferry.files.rooted import OPEN_DIRECTORY
from tesferry.limits import MIB
from tesferry.storage import urls
from tesferry_transfer.cache.watchdog import Heartbeat, StalledError
from tesferry_transfer.filesystem.source import CHUNK, FileInfo, write_at
from tesferry_transfer.stores.base import ContentId

log = structlog.get_logger()

# A download or a copy that moves less than this in StallTimeout counts as stalled.
LEAST_PROGRESS = 64 * MIB
# Until a second task has shown it to be shared, an entry ranks as if it were this much older.
_DOWNLOAD_HANDICAP_NS = 24 * 3600 * 10**9
OUTPUT_HANDICAP_NS = _DOWNLOAD_HANDICAP_NS + 10 * 60 * 10**9

DATA, RECORD = "data", "record"
# Empty files. An entry has the first until its first hit, and an output the other until its second.
_UNREAD, _OUTPUT = "unread", "output"
_FICLONE = 0x40049409
_PART_BYTES, _READ_BYTES = 16 * MIB, MIB // 2
# What the records of earlier releases lack.
_LATER_FIELDS = {"digest": "", "needs_crc": False, "is_output": False}
_LOCK_POLL_SECONDS = 0.01

_EVICTED_BYTES = Counter("tesferry_transfer_cache_evicted_bytes", "Bytes evicted by this process.")


@dataclass(frozen=True, slots=True)
class SourceVersion:
    """One version of a file. Equal keys mean equal bytes.

    `url` is redacted. `info.version` is set if a conditional read can name this version.
    """

    key: str
    url: str
    size: int
    info: FileInfo


def source_version(partition: str, url: str, content: ContentId, info: FileInfo) -> SourceVersion:
    """For a file that a store has read or written, and whose size is known."""
    assert info.size
    digest = _hash(
        partition, urls.without_signature(url), content.location, content.version, info.size
    )
    key = f"{hash_of_url(partition, url)}-{digest}"
    return SourceVersion(key, urls.redact(url), info.size, info)


def hash_of_url(partition: str, url: str) -> str:
    """How the keys of all of a URL's versions start."""
    return _hash(partition, urls.without_signature(url))[:16]


def _hash(*fields: str | int) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


class DamagedError(OSError):
    """An entry is not what its record says."""


class OutputChangedError(DamagedError):
    """An output was changed in its workspace after its upload, which is no fault of the cache."""


@dataclass(frozen=True, slots=True)
class EntryRecord:
    """The stored description of an entry or a fill. `url` is redacted.

    `evidence`, `warning` and `digest` are those of the transfer. `source_mtime_ns` and `executable`
    are the source's, as the data file shows them. `inode` and `mtime_ns` are the data file's own.

    An entry that `needs_crc` was not synced, or is a hard link to a task's output. It is never
    bound, and each byte that is taken from it is checked.
    """

    url: str
    size: int
    evidence: str = ""
    warning: str = ""
    digest: str = ""
    source_mtime_ns: int | None = None
    executable: bool = False
    crc: int = 0
    inode: int = 0
    mtime_ns: int = 0
    needs_crc: bool = False
    is_output: bool = False

    @classmethod
    def read(cls, fd: int) -> Self:
        try:
            stored = _LATER_FIELDS | json.loads(os.pread(fd, MIB, 0))
            return cls(**{name: stored[name] for name in cls.__dataclass_fields__})
        except (ValueError, TypeError, KeyError):
            raise DamagedError("its record cannot be read") from None

    def damage(self, problem: str) -> DamagedError:
        return (OutputChangedError if self.is_output else DamagedError)(problem)

    def write(self, fd: int) -> None:
        write_at(fd, json.dumps(asdict(self)).encode().ljust(os.fstat(fd).st_size), 0)


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """An open entry, whose size, inode and time are those of its record.

    Its methods raise DamagedError, with the task's file written, if a CRC is not the record's.
    """

    record: EntryRecord
    _directory: int
    _data: int

    def link(self, path: str) -> None:
        """Give the data another name, which keeps it from eviction."""
        os.link(DATA, path, src_dir_fd=self._directory)

    def clone_to(self, fd: int, heartbeat: Heartbeat) -> bool:
        with heartbeat.using_task_file():
            if not _clone(self._data, fd):
                return False
            clone = os.dup(fd)
        try:
            if self.record.needs_crc:
                self._check(_crc(clone, os.fstat(clone).st_size, heartbeat))
        finally:
            os.close(clone)
        return True

    def copy_to(self, fd: int, heartbeat: Heartbeat) -> None:
        def write(chunk: memoryview, offset: int) -> None:
            with heartbeat.using_task_file():
                try:
                    write_at(fd, chunk, offset)
                except OSError as error:  # The workspace's fault, not the cache's.
                    raise from_os_error(error) from None

        self._check(_crc(self._data, self.record.size, heartbeat, write))

    def _check(self, crc: int) -> None:
        if crc != self.record.crc:
            raise self.record.damage("its bytes do not match their CRC")


@contextmanager
def open_entry(path: str, url: str, heartbeat: Heartbeat) -> Iterator[CacheEntry | None]:
    """The entry, safe from eviction, or None. A damaged one is removed."""
    with ExitStack() as opened:
        try:
            directory = os.open(path, OPEN_DIRECTORY)
            opened.callback(os.close, directory)
            record_file = opened.enter_context(closing(LockFile(RECORD, dir_fd=directory)))
            record_file.lock(heartbeat, shared=True)
            data = os.open(DATA, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=directory)
        except FileNotFoundError:
            yield None
            return
        opened.callback(os.close, data)
        try:
            record, status = EntryRecord.read(record_file.fd), os.fstat(data)
            found = (status.st_size, status.st_ino, status.st_mtime_ns)
            if found != (record.size, record.inode, record.mtime_ns):
                raise record.damage("its size, inode or time has changed")
            # Stored entries may have a key that lost a query which selected their bytes.
            if "?" in record.url and "?" not in url:
                raise DamagedError("it came from another URL")
            os.utime(record_file.fd)
            if not _unlink(_UNREAD, directory):
                _unlink(_OUTPUT, directory)
            yield CacheEntry(record, directory, data)
        except DamagedError:
            for name in (DATA, RECORD):  # By descriptor: the path may be a new entry's.
                _unlink(name, directory)
            raise


class ListedEntry(NamedTuple):
    """An entry as it was seen. The lowest `rank` is evicted first.

    It `is_in_use` while a task reads it or has it bound.
    """

    rank: int
    path: str
    size: int
    last_used_ns: int
    is_in_use: bool


def look_at(path: str) -> ListedEntry | None:
    """None if the entry is gone, or half removed."""
    with suppress(FileNotFoundError), closing(LockFile(f"{path}/{RECORD}")) as file:
        size, used = os.stat(f"{path}/{DATA}").st_size, os.fstat(file.fd).st_mtime_ns
        if os.path.exists(f"{path}/{_OUTPUT}"):
            rank = used - OUTPUT_HANDICAP_NS
        else:
            rank = used - _DOWNLOAD_HANDICAP_NS * os.path.exists(f"{path}/{_UNREAD}")
        return ListedEntry(rank, path, size, used, not _lock_if_idle(path, file))
    return None


def evict(entry: ListedEntry, heartbeat: Heartbeat) -> bool:
    """Remove an entry unless it is in use. Returns whether it is gone."""
    heartbeat.beat()
    with suppress(FileNotFoundError), closing(LockFile(f"{entry.path}/{RECORD}")) as file:
        if not _lock_if_idle(entry.path, file):
            return False
        remove_entry(entry.path)
        _EVICTED_BYTES.inc(entry.size)
        log.info("cache entry evicted", size=entry.size)
    return True


def remove_entry(path: str) -> None:
    for name in (DATA, RECORD, _UNREAD, _OUTPUT):
        _unlink(f"{path}/{name}")
    with suppress(OSError):  # NFS keeps a file that is still open there.
        os.rmdir(path)


def is_whole(path: str) -> bool:
    return all(os.path.exists(f"{path}/{name}") for name in (RECORD, DATA))


def read_record(path: str) -> EntryRecord | None:
    """The record of an entry or a fill, unless it is gone, damaged or not yet written."""
    with suppress(FileNotFoundError, DamagedError), open(f"{path}/{RECORD}", "rb") as file:
        return EntryRecord.read(file.fileno())
    return None


class Fill:
    """A directory in `fills/`. It is live while its record is locked and was touched lately."""

    def __init__(self, path: str, source: SourceVersion, heartbeat: Heartbeat) -> None:
        self.path = path
        self.data_path = f"{path}/{DATA}"
        os.mkdir(path)
        self._source = source
        self._record_file = LockFile(f"{path}/{RECORD}", create=True)
        self._record_file.lock(heartbeat)
        EntryRecord(source.url, source.size).write(self._record_file.fd)

    def touch(self) -> None:
        os.utime(self._record_file.fd)

    def reserve(self) -> None:
        """Make the data file. Others count its size as taken."""
        with open(self.data_path, "xb") as file:
            file.truncate(self._source.size)

    def copy(
        self,
        fd: int,
        record: EntryRecord,
        check_room: Callable[[], None],
        heartbeat: Heartbeat,
    ) -> EntryRecord:
        """Clone or copy a task's file to the data file. Returns `record` with the CRC."""

        def keep_live(_chunk: memoryview, offset: int) -> None:
            if offset % LEAST_PROGRESS == 0:
                self.touch()

        size, info = self._source.size, self._source.info
        with open(self.data_path, "r+b", buffering=0) as file:
            data, crc = file.fileno(), Crc()
            with heartbeat.using_task_file():
                is_cloned = _clone(fd, data)
            is_durable = is_cloned or not record.needs_crc
            for offset in range(0, size, CHUNK):
                with heartbeat.using_task_file():
                    chunk = os.pread(fd, CHUNK, offset)
                crc.update(chunk)
                if not is_cloned:
                    write_at(data, chunk, offset)
                if (offset + CHUNK) % LEAST_PROGRESS == 0:
                    if is_durable:
                        os.fdatasync(data)  # One sync of a huge file would look like a stall.
                    self.touch()
                    heartbeat.beat()
                    check_room()
            os.fchmod(data, 0o555 if info.executable else 0o444)
            if info.mtime_ns is not None:
                os.utime(data, ns=(time.time_ns(), min(info.mtime_ns, time.time_ns())))
            if is_durable:
                os.fsync(data)
                if _crc(data, size, heartbeat, keep_live) != crc.value:
                    raise DamagedError("a new entry did not read back as it was written")
        return replace(record, crc=crc.value, needs_crc=not is_durable)

    def finish(self, record: EntryRecord) -> None:
        """Write what makes the directory an entry, once it is renamed."""
        status = os.stat(self.data_path)
        for name in (_UNREAD, _OUTPUT) if record.is_output else (_UNREAD,):
            os.close(os.open(f"{self.path}/{name}", os.O_WRONLY | os.O_CREAT, 0o600))
        replace(record, inode=status.st_ino, mtime_ns=status.st_mtime_ns).write(
            self._record_file.fd
        )
        if not record.needs_crc:
            os.fsync(self._record_file.fd)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._record_file.close()


class LockFile:
    """An open file for flock. Threads exclude each other too, if each opens its own."""

    fd = -1

    def __init__(self, path: str, *, create: bool = False, dir_fd: int | None = None) -> None:
        # NFS gives an exclusive lock only on a file that is open for writing.
        flags = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0)
        self.fd = os.open(path, flags, 0o600, dir_fd=dir_fd)

    def try_lock(self, *, shared: bool = False) -> bool:
        return try_lock(self.fd, shared=shared)

    def lock(
        self, heartbeat: Heartbeat, timeout: float = math.inf, *, shared: bool = False
    ) -> None:
        """Wait for the lock. It polls, because a blocked flock could not be abandoned."""
        deadline = time.monotonic() + timeout
        while not self.try_lock(shared=shared):
            heartbeat.check()
            if time.monotonic() > deadline:
                raise StalledError
            time.sleep(_LOCK_POLL_SECONDS)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close  # Abandoned work may return a fill that nobody is left to receive.


def _lock_if_idle(path: str, record_file: LockFile) -> bool:
    """A pin is linked under a shared lock, so none can appear after this look."""
    if not record_file.try_lock():
        return False
    if os.stat(f"{path}/{DATA}").st_nlink == 1:
        return True
    record = read_record(path)
    return bool(record and record.needs_crc)  # It is never bound, so the link is its workspace's.


def _unlink(path: str, directory: int | None = None) -> bool:
    try:
        os.unlink(path, dir_fd=directory)
    except FileNotFoundError:
        return False
    return True


def _crc(
    fd: int,
    size: int,
    heartbeat: Heartbeat,
    take: Callable[[memoryview, int], None] = lambda _chunk, _offset: None,
) -> int:
    """A file's CRC. `take` gets each chunk and its offset, in no fixed order.

    Each of two threads has a part of its own, so a chunk stays in one core's cache from its read
    to its write. Handing chunks from a reader to a writer takes over twice as long.
    """

    def crc_of_part(start: int) -> Crc:
        buffer, crc = memoryview(bytearray(_READ_BYTES)), Crc()
        offset, end = start, min(start + _PART_BYTES, size)
        if start % LEAST_PROGRESS == 0:
            heartbeat.beat()
        while offset < end:
            heartbeat.check()
            if not (chunk := buffer[: os.preadv(fd, [buffer[: end - offset]], offset)]):
                raise DamagedError("it has been cut short")
            take(chunk, offset)
            crc.update(chunk)
            offset += len(chunk)
        return crc

    whole, starts = Crc(), range(0, size, _PART_BYTES)
    with ThreadPoolExecutor(2, "cache") as threads:
        for start, crc in zip(starts, threads.map(crc_of_part, starts), strict=True):
            whole.append(crc, min(_PART_BYTES, size - start))
    return whole.value


def _clone(source: int, destination: int) -> bool:
    """Make a file share another's blocks, if one filesystem has both and can do that."""
    try:
        fcntl.ioctl(destination, _FICLONE, source)
    except OSError:
        return False
    return True
