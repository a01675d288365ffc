"""HTTP/1.1 requests over kept-alive connections, for every store that speaks HTTP.

Python's HTTP clients rewrite request targets, which breaks literal keys and signed URLs. They also
cannot be interrupted, and cost more for each small file than all the rest of its transfer. So
http.client only opens connections here, and llhttp parses the answers.
"""

import base64
import http.client
import re
import socket
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import cache, lru_cache
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from tesferry.errors import StorageError
from tesferry.process.cancellation import CancelToken
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.stores.response import Response, connection_error
from tesferry_transfer.stores.sockets import interruptible

Dial = Callable[[tuple[str, int], float], socket.socket]

# Servers close idle connections, Apache after five seconds.
_IDLE_SECONDS = 4
_SENDABLE_TARGET = re.compile(r"[!-~]+")


class Origin(NamedTuple):
    """A server. `authority` is HOST or HOST:PORT, and `ca_file` replaces the system's roots."""

    scheme: str
    authority: str
    ca_file: str | None = None


class Connections:
    """A pool for one process. It honours HTTP_PROXY, HTTPS_PROXY and NO_PROXY."""

    def __init__(self, timeout: float, most_idle: int, dial: Dial = socket.create_connection):
        self._timeout = timeout
        self._most_idle = most_idle
        self._dial = dial
        self._idle: list[tuple[Origin, float, socket.socket]] = []
        self._lock = threading.Lock()
        self.proxy_for = lru_cache(256)(_proxy_for)

    @contextmanager
    def request(
        self,
        origin: Origin,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | Iterable[bytes] | None = None,
        *,
        cancel: CancelToken | None,
    ) -> Iterator[Response]:
        """Send `target` exactly as given, with a body of the length that `headers` state.

        Cancelling `cancel` interrupts the exchange.
        """
        if (proxy := self.proxy_for(origin)) and origin.scheme == "http":
            target = f"http://{origin.authority}{target}"
            headers = {**headers, **_proxy_login(proxy)}
        head = _head(method, target, {"Host": origin.authority, **headers})
        connection = self._reuse(origin) or self._connect(origin)
        try:
            with (
                interruptible(connection, cancel) if cancel else nullcontext(),
                closing(_exchange(connection, head, body, origin.authority)) as response,
            ):
                yield response
            if cancel:
                cancel.check()  # Cancelling may have shut the socket down.
        except BaseException:
            connection.close()
            raise
        if response.leaves_connection_ready and response.status < 300:
            self._keep(origin, connection)
        else:
            connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[2].close()

    def _reuse(self, origin: Origin) -> socket.socket | None:
        now = time.monotonic()
        with self._lock:
            while self._idle and self._idle[0][1] < now:
                self._idle.pop(0)[2].close()
            for index in reversed(range(len(self._idle))):
                if self._idle[index][0] == origin:
                    return self._idle.pop(index)[2]
        return None

    def _keep(self, origin: Origin, connection: socket.socket) -> None:
        idle = origin, time.monotonic() + _IDLE_SECONDS, connection
        with self._lock:
            self._idle.append(idle)
            if len(self._idle) > self._most_idle:
                self._idle.pop(0)[2].close()

    def _connect(self, origin: Origin) -> socket.socket:
        try:
            with closing(self._opener(origin)) as opener:
                opener.connect()
                connection: socket.socket = opener.sock
                opener.sock = None
        except (http.client.InvalidURL, UnicodeError):
            raise _unsendable() from None
        except (OSError, http.client.HTTPException) as error:
            raise connection_error(error, origin.authority) from None
        if isinstance(connection, ssl.SSLSocket):
            # A body without a length is whole only if TLS says that it has ended.
            connection.suppress_ragged_eofs = False  # type: ignore[attr-defined]
        return connection

    def _opener(self, origin: Origin) -> http.client.HTTPConnection:
        proxy = self.proxy_for(origin)
        peer = f"{proxy.hostname}:{proxy.port or 80}" if proxy else origin.authority
        if origin.scheme == "http":
            opener = http.client.HTTPConnection(peer, timeout=self._timeout)
        else:
            tls = _tls(origin.ca_file)
            opener = http.client.HTTPSConnection(peer, timeout=self._timeout, context=tls)
            if proxy:
                opener.set_tunnel(origin.authority, headers=_proxy_login(proxy))
        if not proxy:
            opener._create_connection = lambda to, timeout, _: self._dial(to, timeout)  # type: ignore[attr-defined]
        return opener


def _head(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    values = "".join(headers.values())
    if not (_SENDABLE_TARGET.fullmatch(target) and values.isascii() and values.isprintable()):
        raise _unsendable()
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode()


def _exchange(
    connection: socket.socket, head: bytes, body: bytes | Iterable[bytes] | None, server: str
) -> Response:
    try:
        connection.sendall(head + body if isinstance(body, bytes) else head)
        for chunk in () if isinstance(body, bytes | None) else body:
            connection.sendall(chunk)
    except OSError as error:
        # A server that refuses an upload may hang up on its body; its answer says why.
        if not isinstance(error, TimeoutError):
            if (refusal := Response(connection, server, has_body=True)).status >= 300:
                return refusal
            refusal.close()
        raise connection_error(error, server) from None
    return Response(connection, server, has_body=not head.startswith(b"HEAD "))


def _unsendable() -> StorageError:
    return StorageError(
        Reason.REASON_REJECTED,
        "the URL or a header has a bad host or port, or a character that HTTP cannot carry. "
        "Correct or percent-encode it.",
    )


@cache
def _tls(ca_file: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


def _proxy_for(origin: Origin) -> SplitResult | None:
    proxy = urllib.request.getproxies().get(origin.scheme)
    if not proxy or urllib.request.proxy_bypass(origin.authority):
        return None
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if parts.scheme != "http":
        raise StorageError(
            Reason.REASON_INVALID_CONFIG,
            f"{origin.scheme.upper()}_PROXY must be an http:// URL. No other kind is supported.",
        )
    return parts


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    login = basic_login(unquote(proxy.username), unquote(proxy.password or ""))
    return {"Proxy-Authorization": login}


def basic_login(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
