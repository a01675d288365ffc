"""An HTTP or FTP URL, taken apart without rewriting it."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

from tesferry.errors import StorageError
from tesferry.v1.failure_pb2 import Reason

_PORTS = {"http": 80, "https": 443, "ftp": 21}
_URL = re.compile(r"(?P<server>[A-Za-z]+://[^/?#]*)(?P<target>[^#]*)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True, slots=True)
class Login:
    user: str = field(repr=False)
    password: str = field(repr=False)


class Server(NamedTuple):
    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Locator:
    """`authority` is the host and port as written, and `target` the path and query."""

    server: Server
    authority: str
    login: Login | None
    target: str = field(repr=False)

    @classmethod
    def of(cls, url: str) -> Self:
        try:
            if _CONTROL.search(url) or not (match := _URL.match(url)):
                raise ValueError
            parts = urlsplit(match["server"])
            if parts.scheme not in _PORTS or not parts.hostname or parts.port == 0:
                raise ValueError
            host = parts.hostname.encode("idna").decode()
            server = Server(parts.scheme, host, parts.port or _PORTS[parts.scheme])
        except ValueError:
            raise StorageError(
                Reason.REASON_INVALID_TASK,
                "the URL has a bad host or port, or a control character. Correct it, and "
                "percent-encode any password.",
            ) from None
        authority = parts.netloc.rpartition("@")[2]
        if not authority.isascii():
            authority = str(server) if parts.port else host
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        target = "/" + match["target"].removeprefix("/")
        return cls(server, authority, Login(user, password) if user or password else None, target)
