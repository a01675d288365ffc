"""Open directories, and the names in them that `Root` resolves paths to."""

import errno
import os
from dataclasses import dataclass

# The device and the inode.
Identity = tuple[int, int]


class OpenDirectory:
    """A descriptor that threads share. It is closed when the last of them lets go of it.

    `components` is its path below its root.
    """

    def __init__(self, fd: int, components: tuple[str, ...] = ()) -> None:
        self.fd = fd
        self.components = components
        self.identities: list[Identity] = []

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close


@dataclass(frozen=True, slots=True)
class Place:
    """A name in an open directory. `path` is where that is below `root`, with no link in it."""

    directory: int
    name: str
    root: str
    path: str
    status: os.stat_result | None
    # Those of the directory and of the root, once known. A directory's places share the list.
    identities: list[Identity]

    def device(self) -> int:
        """That of the directory."""
        return (self.identities or [_identity(".", self.directory)])[0][0]

    def has_moved(self) -> bool:
        """Whether the open directory is no longer the one that its path names.

        The kernel follows links in that path, so the way back up to the root is checked too.
        """
        down, up = self.path.rpartition("/")[0], "./" + "../" * self.path.count("/")
        try:
            if not self.identities:
                self.identities[:] = _identity(".", self.directory), _identity(self.root)
            found = [_identity(f"{self.root}/{down}"), _identity(up, self.directory)]
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                raise
            return error.errno != errno.ENAMETOOLONG  # Too long a path proves nothing.
        return found != self.identities


def _identity(path: str, directory: int | None = None) -> Identity:
    status = os.stat(path, dir_fd=directory)
    return status.st_dev, status.st_ino
