"""What a store asks libcurl to send."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple


class Origin(NamedTuple):
    """A server. `authority` is HOST or HOST:PORT, and `ca_file` replaces the system's roots."""

    scheme: str
    authority: str
    ca_file: str | None = None


def https_ca_file() -> str | None:
    return os.environ.get("REQUESTS_CA_BUNDLE") or None


class Stream(NamedTuple):
    """A body that is too large to hold. Each call of `chunks` starts it again."""

    chunks: Callable[[], Iterable[bytes]]
    size: int


class Request(NamedTuple):
    """`target`, the path and query, is sent exactly as given.

    `cookies` is a jar in libcurl's format, which the response updates. A pool whose requests
    have none neither sends nor keeps cookies.
    """

    origin: Origin
    method: str
    target: str
    headers: Mapping[str, str]
    body: bytes | Stream | None = None
    cookies: list[str] | None = None
