"""An output on its way to a store, from where it goes on into the cache."""

import fcntl
import os
import signal
from collections.abc import Iterator

from tesferry.errors import StorageError
from tesferry.files.crc import Crc
from tesferry.files.rooted import Root
from tesferry_transfer.filesystem.source import ByteMeter, Source


class OutputSource(Source):
    """A Source that keeps the CRC of the very bytes that were sent.

    The file may change afterwards and leave no mark, as through `mmap`. Its entry is held to this
    CRC, so no other bytes are ever served as that upload.
    """

    def __init__(self, workspace: Root, path: str, meter: ByteMeter) -> None:
        super().__init__(workspace, path, meter)
        self._workspace = workspace
        self._path = path
        # The end and the CRC of each part, by its start, as it was last sent.
        self._sent: dict[int, tuple[int, Crc]] = {}

    def fileno(self) -> int:
        return self._fd

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        offset, crc = start, Crc()
        for chunk in super().chunks(start, end):
            crc.update(chunk)
            offset += len(chunk)
            self._sent[start] = offset, crc
            yield chunk

    def sent_crc(self) -> int | None:
        """None unless the parts fit together, which those of a resumed upload may not."""
        offset, whole = 0, Crc()
        for start, (end, crc) in sorted(self._sent.items()):
            if start != offset:
                return None
            whole.append(crc, end - start)
            offset = end
        return whole.value if offset == self.size else None

    def link(self, path: str) -> bool:
        """Give the file a second name, if it is the workspace's alone and nobody is writing it."""
        try:
            with self._workspace.locate(self._path) as place:
                if place.root != self._workspace.path:  # It is a bound input.
                    return False
            # The kernel refuses a read lease while any process has the file open or mapped for
            # writing. A lease that is broken sends a signal, and this one is ignored.
            fcntl.fcntl(self._fd, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(self._fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            # Only with a directory's descriptor does Python follow the link in /proc.
            os.link(f"/proc/self/fd/{self._fd}", path, src_dir_fd=self._workspace.fileno())
        except (OSError, StorageError):
            return False
        if not (is_alone := os.stat(path).st_nlink == 2):
            os.unlink(path)
        return is_alone
