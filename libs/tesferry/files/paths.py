"""Absolute POSIX paths as text. Nothing here touches a filesystem."""

import posixpath
from collections.abc import Iterator


def normalise(path: str) -> str:
    """An absolute path without `.`, `..`, or doubled and trailing slashes. `..` stops at `/`."""
    return posixpath.normpath("/" + path.lstrip("/"))


def below(path: str, base: str) -> str | None:
    """What follows `base` in `path`, by whole components: "" if equal, None if outside."""
    prefix = base.rstrip("/") + "/"
    if path.startswith(prefix):
        return path[len(prefix) :]
    return "" if path == prefix[:-1] else None


def contains(base: str, path: str) -> bool:
    """Whether `path` is `base` or lies below it."""
    return below(path, base) is not None


def join(base: str, name: str) -> str:
    """`name` below `base`, where either may be empty."""
    return f"{base.rstrip('/')}/{name}" if base and name else base or name


def parents(path: str) -> Iterator[str]:
    """The directories above a normalised path, nearest first, without `/`."""
    while path := path.rpartition("/")[0]:
        yield path
