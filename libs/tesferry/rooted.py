"""File access that cannot leave a directory, whatever links appear in it and when.

The kernel never follows a link or `..` here. Each component is opened from its parent's
descriptor with O_NOFOLLOW, and a link's text is resolved by this module, so there is no moment
between a check and a use in which a swap could matter.
"""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from tesferry import limits, paths
from tesferry.errors import StorageError, quoted
from tesferry.v1.failure_pb2 import Reason

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TRAVERSE = _DIRECTORY | getattr(os, "O_PATH", 0)
_BEYOND_REACH = "leads outside the files that the task was given"
_REMEDIES = {
    errno.ENOENT: (Reason.REASON_NOT_FOUND, "Check the name."),
    errno.ENOTDIR: (Reason.REASON_WRONG_KIND, "Part of the path is a file; use another path."),
    errno.EISDIR: (Reason.REASON_WRONG_KIND, "Use another path, or remove the directory."),
    errno.EACCES: (Reason.REASON_ACCESS_DENIED, "Give the transfer service's user access."),
    errno.EPERM: (Reason.REASON_ACCESS_DENIED, "Give the transfer service's user access."),
    errno.EROFS: (Reason.REASON_ACCESS_DENIED, "Mount the volume read-write."),
    errno.ENOSPC: (Reason.REASON_NO_SPACE, "Free some space, or ask for a larger disk."),
    errno.EDQUOT: (Reason.REASON_NO_SPACE, "Free some space, or raise the quota."),
    errno.ELOOP: (Reason.REASON_UNSAFE_PATH, "It became a link while it was being opened."),
    errno.ENAMETOOLONG: (Reason.REASON_LIMIT_EXCEEDED, "Use a shorter name."),
    errno.ESTALE: (Reason.REASON_UNAVAILABLE, "The mount is stale; remount it."),
    errno.ENOTCONN: (Reason.REASON_UNAVAILABLE, "The mount's driver is gone; remount it."),
    errno.EMFILE: (Reason.REASON_UNAVAILABLE, "Lower Transfer.Concurrency or raise ulimit -n."),
}


def from_os_error(error: OSError, subject: str = "") -> StorageError:
    """The one translation of filesystem errors."""
    reason, remedy = _REMEDIES.get(
        error.errno or 0, (Reason.REASON_FILESYSTEM, "Check the volume and its driver.")
    )
    cause = (error.strerror or type(error).__name__).lower()
    return StorageError(reason, f"{quoted(subject) + ': ' if subject else ''}{cause}. {remedy}")


@dataclass(frozen=True, slots=True)
class Place:
    """A name in an open directory. `path` is where that is below `root`, with no link in it."""

    directory: int
    name: str
    root: str
    path: str
    status: os.stat_result | None


class Root:
    """An open directory. Paths given to it are relative to it, with or without a leading slash.

    An absolute link is followed only if it starts with one of `seen_as`, the places at which
    its author may have seen this directory: ["/"] makes it a container's root. With `reach`, a
    link must also end at or below one of those paths. Methods raise OSError or StorageError.
    """

    def __init__(
        self,
        path: str,
        *,
        seen_as: Sequence[str] = (),
        reach: Sequence[str] = ("/",),
        fd: int | None = None,
    ) -> None:
        self.path = path
        self._seen_as = (path, os.path.realpath(path), *seen_as)
        self._reach = reach
        self._grafts: dict[str, tuple[Root, str]] = {}
        try:
            self._fd = os.open(path, _TRAVERSE & ~os.O_NOFOLLOW) if fd is None else fd
        except OSError as error:
            raise from_os_error(error, path) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._fd)

    def subdirectory(
        self, path: str, *, create: bool = False, seen_as: Sequence[str] = ()
    ) -> "Root":
        """A root below this one, reached through no link at all."""
        with (
            Root(self.path, reach=(), fd=os.dup(self._fd)) as strict,
            strict.locate(f"{path}/.", parents=0o755 if create else None) as place,
        ):
            fd = os.dup(place.directory)
        return Root(paths.join(self.path, path), seen_as=seen_as, fd=fd)

    def graft(self, path: str, other: "Root", source: str) -> None:
        """From now on, `path` leads to `source` in another root, as a bind mount would."""
        self._grafts[path.strip("/")] = other, source

    @contextmanager
    def locate(
        self, path: str, *, follow: bool = True, parents: int | None = None
    ) -> Iterator[Place]:
        """The place that `path` names, which need not exist.

        `follow` resolves a link in the last component too. `parents` is the exact mode with
        which to create missing parents.
        """
        walk = _Walk(self, path, parents)
        try:
            yield walk.finish(follow)
        finally:
            walk.leave()

    def open(self, path: str, flags: int = os.O_RDONLY, mode: int = 0o666) -> int:
        """A descriptor of a regular file. A device, socket or pipe is refused unopened."""
        return self.open_with_status(path, flags, mode)[0]

    def open_with_status(
        self, path: str, flags: int = os.O_RDONLY, mode: int = 0o666
    ) -> tuple[int, os.stat_result]:
        with self.locate(path) as place:
            if place.status:
                require_regular(place.status)
            fd = os.open(
                place.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=place.directory
            )
        try:
            require_regular(status := os.fstat(fd))
            if place.status is None and flags & os.O_CREAT:
                os.fchmod(fd, mode)
        except BaseException:
            os.close(fd)
            raise
        return fd, status

    def stat(self, path: str) -> os.stat_result:
        with self.locate(path) as place:
            if place.status is None:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            return place.status

    def list(self, path: str) -> list[tuple[str, int]]:
        """A directory's names in order, each with its S_IFMT kind; 0 for a special file."""
        with self.locate(path) as place:
            return list_directory(place.directory, place.name)

    def make_directory(self, path: str, mode: int) -> None:
        """Create a directory and its parents. Those that it creates get exactly `mode`."""
        with self.locate(f"{path}/.", parents=mode):
            pass

    def fileno(self) -> int:
        return self._fd


def require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise StorageError(
            Reason.REASON_UNSAFE_PATH,
            "it is a link, device, socket or pipe where a regular file is needed. Remove it.",
        )


def list_directory(parent: int, name: str = ".") -> list[tuple[str, int]]:
    fd = os.open(name, _DIRECTORY, dir_fd=parent)
    try:
        with os.scandir(fd) as entries:
            return sorted((entry.name, _kind(entry)) for entry in entries)
    finally:
        os.close(fd)


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFREG if entry.is_file() else stat.S_IFDIR if entry.is_dir() else 0


class _Walk:
    """One resolution of a path. It holds a single descriptor, so `..` starts again at the root."""

    def __init__(self, root: Root, path: str, parents: int | None) -> None:
        self._root = root
        self._reach = root._reach
        self._parents = parents
        self._fd = root.fileno()
        self._behind: list[str] = []
        self._ahead = _reversed_components(path)
        self._links: list[str] = []
        self._in_link = len(self._ahead) + 1  # With this many or more ahead, a link is being read.

    def finish(self, follow: bool) -> Place:
        while True:
            name = self._ahead.pop() if self._ahead else "."
            if name == "..":
                self._go_up()
            elif self._root._grafts and self._cross_graft(name):
                continue
            elif self._ahead:
                self._enter(name)
            else:
                status = self._status(name) if follow else None
                if status and stat.S_ISLNK(status.st_mode):
                    self._follow(name)
                    continue
                path = "/".join(self._behind if name == "." else [*self._behind, name])
                if self._links and not any(paths.contains(at, f"/{path}") for at in self._reach):
                    raise self._unsafe(_BEYOND_REACH)
                return Place(self._fd, name, self._root.path, path, status)

    def leave(self) -> None:
        if self._fd != self._root.fileno():
            os.close(self._fd)
        self._fd = self._root.fileno()

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(name, dir_fd=self._fd, follow_symlinks=False)
        except FileNotFoundError:
            self._refuse_dangling()
            return None

    def _enter(self, name: str) -> None:
        if name == ".":
            return
        try:
            fd = os.open(name, _TRAVERSE, dir_fd=self._fd)
        except FileNotFoundError:
            self._refuse_dangling()
            if self._parents is None:
                raise
            fd = self._create(name, self._parents)
        except OSError:
            status = self._status(name)
            if not (status and stat.S_ISLNK(status.st_mode)):
                raise
            self._follow(name)
            return
        self.leave()
        self._fd = fd
        self._behind.append(name)

    def _create(self, name: str, mode: int) -> int:
        try:
            os.mkdir(name, 0o755, dir_fd=self._fd)
        except FileExistsError:
            return os.open(name, _TRAVERSE, dir_fd=self._fd)
        fd = os.open(name, _DIRECTORY, dir_fd=self._fd)
        with suppress(OSError):  # Some drivers have no chmod, and give every directory one mode.
            os.fchmod(fd, mode | (os.fstat(fd).st_mode & stat.S_ISGID))
        return fd

    def _follow(self, name: str) -> None:
        target = os.readlink(name, dir_fd=self._fd)
        self._links.append(target)
        if not self._reach:
            raise self._unsafe(_BEYOND_REACH)
        if len(self._links) > limits.LINK_HOPS:
            raise self._unsafe("is part of a loop")
        self._in_link = min(self._in_link, len(self._ahead))
        if target.startswith("/"):
            candidates = (paths.below(target, base) for base in self._root._seen_as)
            inside = next((path for path in candidates if path is not None), None)
            if inside is None:
                raise self._unsafe(f"leads outside {quoted(self._root.path)}")
            self._restart([])
            target = inside
        self._ahead += _reversed_components(target)

    def _cross_graft(self, name: str) -> bool:
        graft = self._root._grafts.get("/".join([*self._behind, name]))
        if graft is None:
            return False
        if ".." in self._ahead:
            raise self._unsafe("leads through a bound input and out again")
        self._restart([])
        self._root, source = graft
        self._fd = self._root.fileno()
        self._ahead += _reversed_components(source)
        return True

    def _go_up(self) -> None:
        if not self._behind:
            raise self._unsafe(f"leads outside {quoted(self._root.path)}")
        self._restart(self._behind[:-1])

    def _restart(self, components: list[str]) -> None:
        self.leave()
        self._behind = []
        self._ahead += reversed(components)

    def _refuse_dangling(self) -> None:
        if len(self._ahead) >= self._in_link:
            raise self._unsafe("leads to nothing that the task can read")

    def _unsafe(self, problem: str) -> StorageError:
        what = f"the link to {quoted(self._links[-1])}" if self._links else "the path"
        return StorageError(
            Reason.REASON_UNSAFE_PATH, f"{what} {problem}. Put the file itself in its place."
        )


def _reversed_components(path: str) -> list[str]:
    return [component for component in reversed(path.split("/")) if component]
