"""Makes one task the filler of an entry, and lets the others tell when it has died or stalled.

The filler downloads into its own workspace as it would without a cache, and copies from there.
So no fault of the cache costs it a second download.
"""

import errno
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from awscrt.checksums import crc64nvme

from tesferry_transfer.cache.entries import (
    BYTES_PER_BEAT,
    DATA,
    RECORD,
    DamagedError,
    Record,
    clone,
    read_chunks,
)
from tesferry_transfer.cache.keys import SourceVersion
from tesferry_transfer.cache.locks import LockFile
from tesferry_transfer.cache.watchdog import Pulse
from tesferry_transfer.filesystem.source import CHUNK, write_at

_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 1
_BEATS_PER_TIMEOUT = 10


class Fill:
    """The right to fill one entry. Its record is locked while it lives, and touched as it moves."""

    def __init__(self, path: str, entry_path: str, source: SourceVersion, pulse: Pulse) -> None:
        self.source = source
        self._path = path
        self._entry_path = entry_path
        os.mkdir(path)
        self._lock = LockFile(f"{path}/{RECORD}", create=True)
        self._lock.lock(pulse)
        Record(source.url, source.etag, source.size).write(self._lock.fd)

    @contextmanager
    def following(self, progress: Callable[[], object], stall_seconds: float) -> Iterator[None]:
        """Show waiters that the download goes on, for as long as its `progress` changes."""
        done = threading.Event()

        def follow() -> None:
            seen = None
            with suppress(OSError):  # Waiters then take over, and publishing reports the fault.
                while not done.wait(stall_seconds / _BEATS_PER_TIMEOUT):
                    if seen != (seen := progress()):
                        os.utime(f"{self._path}/{RECORD}")

        threading.Thread(target=follow, name="cache", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def publish(self, fd: int, evidence: str, warning: str, pulse: Pulse) -> None:
        """Make the downloaded file an entry, once it is durable and has been read back."""
        source = self.source
        with ExitStack() as ending:
            ending.callback(self.discard)
            data = os.open(f"{self._path}/{DATA}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            ending.callback(os.close, data)
            crc = self._copy(fd, data, pulse)
            os.fchmod(data, 0o555 if source.executable else 0o444)
            if source.mtime_ns is not None:
                os.utime(data, ns=(time.time_ns(), min(source.mtime_ns, time.time_ns())))
            os.fsync(data)
            if self._crc_of(data, pulse) != crc:
                raise DamagedError("a new entry did not read back as it was written")
            status = os.fstat(data)
            Record(
                *(source.url, source.etag, source.size, evidence, warning),
                *(source.mtime_ns, source.executable, crc, status.st_ino, status.st_mtime_ns),
            ).write(self._lock.fd)
            os.fsync(self._lock.fd)
            try:
                os.rename(self._path, self._entry_path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another filler was first.
                    raise
            else:
                self._path = ""  # The name is free for another fill now.

    def discard(self) -> None:
        path, self._path = self._path, ""
        if path:
            shutil.rmtree(path, ignore_errors=True)
        self._lock.close()

    def _copy(self, fd: int, data: int, pulse: Pulse) -> int:
        """Returns the CRC of the task's file."""
        with pulse.using_task_file():
            is_cloned = clone(fd, data)
        crc = 0
        for offset in range(0, self.source.size, CHUNK):
            with pulse.using_task_file():
                chunk = os.pread(fd, CHUNK, offset)
            crc = crc64nvme(chunk, crc)
            if not is_cloned:
                write_at(data, chunk, offset)
            if (offset + CHUNK) % BYTES_PER_BEAT == 0:
                os.fdatasync(data)  # One sync of a huge file would look like a stall.
                os.utime(self._lock.fd)
                pulse.beat()
        return crc

    def _crc_of(self, data: int, pulse: Pulse) -> int:
        crc = 0
        for offset, chunk in read_chunks(data, self.source.size, pulse):
            crc = crc64nvme(chunk, crc)
            if offset % BYTES_PER_BEAT == 0:
                os.utime(self._lock.fd)
        return crc


def last_progress(fill_path: str) -> int | None:
    """A number that changes as a fill advances, or None if it has ended or its process has."""
    try:
        with LockFile(f"{fill_path}/{RECORD}") as lock:  # Opening makes NFS ask its server.
            return None if lock.try_lock(shared=True) else os.fstat(lock.fd).st_mtime_ns
    except FileNotFoundError:
        return None


def wait_for_fill(fill_path: str, entry_path: str, stall_seconds: float, pulse: Pulse) -> bool:
    """Wait until a fill ends or the entry exists, or return False if the fill stalls.

    Only this process's clock is read, so machines need not agree on the time.
    """
    began = moved_at = time.monotonic()
    seen = None
    while (progress := last_progress(fill_path)) is not None:
        if os.path.exists(f"{entry_path}/{RECORD}"):
            break
        pulse.beat()
        now = time.monotonic()
        if progress != seen:
            seen, moved_at = progress, now
        elif now - moved_at > stall_seconds:
            return False
        longest = min(_LONGEST_POLL_SECONDS, stall_seconds / _BEATS_PER_TIMEOUT)
        time.sleep(min(max(_POLL_SECONDS, (now - began) / 100), longest))
    return True
