"""An open local file that is being read, and must not change meanwhile."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from tesferry.errors import StorageError, from_os_error
from tesferry.files.rooted import Root
from tesferry.limits import MIB
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.filesystem.file_info import FileInfo
from tesferry_transfer.scheduling.meter import ByteMeter

CHUNK = MIB
_KERNEL_CHUNK = 16 * MIB


class Source:
    """Reads are positional, so several threads can send parts of it at once."""

    def __init__(self, root: Root, path: str, meter: ByteMeter) -> None:
        self._meter = meter
        self._fd, self.status = root.open_with_status(path)
        self.size = self.status.st_size
        self.info = FileInfo.of(self.status)
        meter.cores.spread_for(self.size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._fd)

    def scan(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The bytes, for a digest. If the file has changed, an error replaces the last chunk."""
        end = self.size if end is None else end
        try:
            while start < end:
                self._meter.cancel.check()
                chunk = os.pread(self._fd, min(CHUNK, end - start), start)
                start += len(chunk)
                if not chunk:
                    raise _changed()
                if start == end:
                    self._check_unchanged()
                yield chunk
        except OSError as error:
            raise from_os_error(error) from None

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """As `scan`, for sending: the bytes count as progress and keep to the bandwidth cap."""
        for chunk in self.scan(start, end):
            self._meter.moved(len(chunk))
            yield chunk

    def copy_to(self, fd: int) -> None:
        """Fill an empty file: with a clone or a kernel copy where the filesystems allow one."""
        done = 0
        # Any refusal, such as EXDEV across filesystems, leaves the rest to plain reads and writes,
        # which meet a real fault again and report it.
        with suppress(OSError, AttributeError):
            while done < self.size and (
                size := os.copy_file_range(
                    self._fd, fd, min(_KERNEL_CHUNK, self.size - done), done, done
                )
            ):
                done += size
                self._meter.moved(size)
        if done == self.size:
            self._check_unchanged()
        for chunk in self.chunks(done):
            write_at(fd, chunk, done)
            done += len(chunk)

    def _check_unchanged(self) -> None:
        now = os.fstat(self._fd)
        if (now.st_size, now.st_mtime_ns) != (self.size, self.status.st_mtime_ns):
            raise _changed()


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)


def _changed() -> StorageError:
    return StorageError(
        Reason.REASON_SOURCE_CHANGED,
        "the file changed while it was being read. Let its writer finish first.",
    )
