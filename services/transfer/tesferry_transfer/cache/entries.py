"""One cached file: its record, its checks, and the three ways in which a task gets it."""

import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from awscrt.checksums import crc64nvme

from tesferry.errors import from_os_error
from tesferry.files.rooted import OPEN_DIRECTORY
from tesferry.limits import MIB
from tesferry_transfer.cache.locks import LockFile
from tesferry_transfer.cache.watchdog import Pulse
from tesferry_transfer.filesystem.source import CHUNK, write_at

DATA, RECORD = "data", "record"
# A cache that cannot move this much within its stall timeout counts as stalled.
BYTES_PER_BEAT = 64 * MIB

_FICLONE = 0x40049409
_LARGEST_RECORD = MIB


class DamagedError(OSError):
    """An entry is not what its record says."""


@dataclass(frozen=True, slots=True)
class Record:
    """`url` is redacted. A fill's record has only the first three fields.

    `source_mtime_ns` and `executable` are the source's, as the data file shows them. `inode` and
    `mtime_ns` are the data file's own.
    """

    url: str
    etag: str
    size: int
    evidence: str = ""
    warning: str = ""
    source_mtime_ns: int | None = None
    executable: bool = False
    crc: int = 0
    inode: int = 0
    mtime_ns: int = 0

    @classmethod
    def read(cls, fd: int) -> Self:
        try:
            record = cls(**json.loads(os.pread(fd, _LARGEST_RECORD, 0)))
        except (ValueError, TypeError):
            raise DamagedError("its record cannot be read") from None
        return record

    def write(self, fd: int) -> None:
        """A later record is longer than the one that it replaces."""
        write_at(fd, json.dumps(dataclasses.asdict(self)).encode().ljust(os.fstat(fd).st_size), 0)


class Entry:
    """An open entry, whose size, inode and time are those of its record."""

    def __init__(self, directory: int, record: Record, data: int) -> None:
        self.record = record
        self._directory = directory
        self._data = data

    def link(self, path: str) -> None:
        """Give the data another name, which keeps it from eviction."""
        os.link(DATA, path, src_dir_fd=self._directory)

    def clone_to(self, fd: int, pulse: Pulse) -> bool:
        with pulse.using_task_file():
            return clone(self._data, fd)

    def copy_to(self, fd: int, pulse: Pulse) -> None:
        """Raises DamagedError, with part of the file written, if the CRC is not the record's."""
        crc = 0
        for offset, chunk in read_chunks(self._data, self.record.size, pulse):
            crc = crc64nvme(chunk, crc)
            with pulse.using_task_file():
                try:
                    write_at(fd, chunk, offset)
                except OSError as error:  # The workspace's fault, not the cache's.
                    raise from_os_error(error) from None
        if crc != self.record.crc:
            raise DamagedError("its bytes do not match their CRC")


@contextmanager
def open_entry(path: str, pulse: Pulse) -> Iterator[Entry | None]:
    """The entry, safe from eviction and marked as used, or None. A damaged one is removed."""
    with ExitStack() as opened:
        try:
            opened.callback(os.close, directory := os.open(path, OPEN_DIRECTORY))
            lock = opened.enter_context(LockFile(RECORD, dir_fd=directory))
            lock.lock(pulse, shared=True)
            data = os.open(DATA, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=directory)
        except FileNotFoundError:
            yield None
            return
        opened.callback(os.close, data)
        try:
            record, status = Record.read(lock.fd), os.fstat(data)
            found = (status.st_size, status.st_ino, status.st_mtime_ns)
            if found != (record.size, record.inode, record.mtime_ns):
                raise DamagedError("its size, inode or time has changed")
            os.utime(lock.fd)
            yield Entry(directory, record, data)
        except DamagedError:
            # By descriptor, since the name may be a new entry's by now.
            for name in (DATA, RECORD):
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=directory)
            raise


def read_chunks(fd: int, size: int, pulse: Pulse) -> Iterator[tuple[int, memoryview]]:
    """A file of the cache, as offsets and chunks. A chunk lasts until the next is taken."""
    buffer = memoryview(bytearray(CHUNK))
    offset = beat_at = 0
    while offset < size:
        if offset >= beat_at:
            pulse.beat()
            beat_at += BYTES_PER_BEAT
        if not (length := os.preadv(fd, [buffer[: size - offset]], offset)):
            raise DamagedError("it has been cut short")
        yield offset, buffer[:length]
        offset += length


def clone(source: int, destination: int) -> bool:
    """Make an empty file share another's blocks, if one filesystem has both and can do that."""
    try:
        fcntl.ioctl(destination, _FICLONE, source)
    except OSError:
        return False
    return True
