"""File locks, which the kernel gives back when their process ends."""

import fcntl
import os
import time
from typing import Self

from tesferry_transfer.cache.watchdog import Pulse

_RETRY_SECONDS = 0.01


class LockFile:
    """An open file for flock. Threads exclude each other too, if each opens its own."""

    fd = -1

    def __init__(self, path: str, *, create: bool = False, dir_fd: int | None = None) -> None:
        # NFS gives an exclusive lock only on a file that is open for writing.
        flags = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0)
        self.fd = os.open(path, flags, 0o600, dir_fd=dir_fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def try_lock(self, *, shared: bool = False) -> bool:
        try:
            fcntl.flock(self.fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def lock(self, pulse: Pulse, *, shared: bool = False) -> None:
        """Wait for the lock. It polls, because a blocked flock could not be abandoned."""
        while not self.try_lock(shared=shared):
            pulse.check()
            time.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close  # Abandoned work may return a lock that nobody is left to receive.
