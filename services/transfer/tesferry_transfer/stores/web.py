"""HTTP/1.1 requests over kept-alive connections, for every store that speaks HTTP.

This is http.client with a pool, because higher-level clients rewrite request targets, which breaks
literal keys and signed URLs, cannot be interrupted, and cost twice the time for each small file.
"""

import base64
import http.client
import socket
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from tesferry.errors import StorageError
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.call import Call
from tesferry_transfer.retries import BusyError
from tesferry_transfer.source import CHUNK

Dial = Callable[[tuple[str, int], float], socket.socket]

# Servers close idle connections, Apache after five seconds.
_IDLE_SECONDS = 4
_REASONS = {
    401: Reason.REASON_ACCESS_DENIED,
    403: Reason.REASON_ACCESS_DENIED,
    404: Reason.REASON_NOT_FOUND,
    410: Reason.REASON_NOT_FOUND,
    412: Reason.REASON_SOURCE_CHANGED,
    416: Reason.REASON_SOURCE_CHANGED,
    507: Reason.REASON_NO_SPACE,
} | dict.fromkeys((408, 429, 500, 502, 503, 504), Reason.REASON_UNAVAILABLE)
_REMEDIES = {
    Reason.REASON_ACCESS_DENIED: "Check the credentials and their permissions.",
    Reason.REASON_NOT_FOUND: "Check the URL.",
    Reason.REASON_SOURCE_CHANGED: "The file changed while it was being read.",
    Reason.REASON_NO_SPACE: "Free some space on the server.",
    Reason.REASON_UNAVAILABLE: "Try again later.",
    Reason.REASON_REJECTED: "Check the URL and the server's settings.",
}


class Origin(NamedTuple):
    """A server. `authority` is HOST or HOST:PORT, and `ca_file` replaces the system's roots."""

    scheme: str
    authority: str
    ca_file: str | None = None


class Response:
    def __init__(self, raw: http.client.HTTPResponse, origin: Origin) -> None:
        self._raw = raw
        self._origin = origin
        self.status = raw.status
        self.length = raw.length
        self.finished = False

    def header(self, name: str) -> str:
        return self._raw.headers.get(name, "")

    def chunks(self) -> Iterator[bytes]:
        """The body as it was sent. A body that is cut short raises."""
        while not self.finished:
            with _translated(self._origin):
                chunk = self._raw.read(CHUNK)
                if not chunk and self._raw.length:
                    raise http.client.IncompleteRead(b"")
            self.finished = not chunk or self._raw.length == 0
            yield chunk

    def body(self, limit: int) -> bytes:
        """The body, or its start if it is longer than `limit`."""
        body = b""
        for chunk in self.chunks():
            body += chunk
            if len(body) > limit:
                break
        return body

    def error(self, detail: str = "", reason: Reason.ValueType | None = None) -> StorageError:
        """The error that this response's status stands for."""
        reason = reason or _REASONS.get(self.status, Reason.REASON_REJECTED)
        message = f"{self._origin.authority} answered {self.status}{detail}. {_REMEDIES[reason]}"
        return BusyError(reason, message, self.header("Retry-After"))


class Connections:
    """A pool for one process. It honours HTTP_PROXY, HTTPS_PROXY and NO_PROXY."""

    def __init__(self, timeout: float, most_idle: int, dial: Dial = socket.create_connection):
        self._timeout = timeout
        self._most_idle = most_idle
        self._dial = dial
        self._idle: list[tuple[Origin, float, http.client.HTTPConnection]] = []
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
        call: Call | None,
    ) -> Iterator[Response]:
        """Send `target` exactly as given. Cancelling `call` interrupts the exchange."""
        headers = {"Host": origin.authority, **headers}
        if (proxy := self.proxy_for(origin)) and origin.scheme == "http":
            target = f"http://{origin.authority}{target}"
            headers |= _proxy_login(proxy)
        connection = self._reuse(origin) or self._connect(origin)
        with ExitStack() as cleanup:
            cleanup.callback(connection.close)
            with ExitStack() as exchange:
                if call:
                    exchange.enter_context(call.interruptible(connection.sock))
                with _translated(origin):
                    raw = _exchange(connection, method, target, headers, body)
                exchange.callback(raw.close)
                response = Response(raw, origin)
                yield response
            if response.finished and response.status < 300 and not raw.will_close:
                if call:
                    call.check()  # Cancelling may have shut the socket down.
                cleanup.pop_all()
                self._keep(origin, connection)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[2].close()

    def _reuse(self, origin: Origin) -> http.client.HTTPConnection | None:
        with self._lock:
            while self._idle and self._idle[0][1] < time.monotonic():
                self._idle.pop(0)[2].close()
            for index in reversed(range(len(self._idle))):
                if self._idle[index][0] == origin:
                    return self._idle.pop(index)[2]
        return None

    def _keep(self, origin: Origin, connection: http.client.HTTPConnection) -> None:
        with self._lock:
            self._idle.append((origin, time.monotonic() + _IDLE_SECONDS, connection))
            if len(self._idle) > self._most_idle:
                self._idle.pop(0)[2].close()

    def _connect(self, origin: Origin) -> http.client.HTTPConnection:
        proxy = self.proxy_for(origin)
        peer = f"{proxy.hostname}:{proxy.port or 80}" if proxy else origin.authority
        connection: http.client.HTTPConnection
        with _translated(origin), ExitStack() as cleanup:
            if origin.scheme == "https":
                tls = _tls(origin.ca_file)
                connection = http.client.HTTPSConnection(peer, timeout=self._timeout, context=tls)
                if proxy:
                    connection.set_tunnel(origin.authority, headers=_proxy_login(proxy))
            else:
                connection = http.client.HTTPConnection(peer, timeout=self._timeout)
            if not proxy:
                dial = self._dial
                connection._create_connection = lambda to, timeout, _: dial(to, timeout)  # type: ignore[attr-defined]
            cleanup.callback(connection.close)
            connection.connect()
            cleanup.pop_all()
        return connection


def _exchange(
    connection: http.client.HTTPConnection,
    method: str,
    target: str,
    headers: Mapping[str, str],
    body: bytes | Iterable[bytes] | None,
) -> http.client.HTTPResponse:
    try:
        connection.request(method, target, body, headers)
    except (BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
        # A server that refuses an upload may hang up on its body; its answer says why.
        response = connection.getresponse()
        if response.status >= 300:
            return response
        response.close()
        raise
    return connection.getresponse()


@cache
def _tls(ca_file: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


def _proxy_for(origin: Origin) -> SplitResult | None:
    proxy = urllib.request.getproxies().get(origin.scheme)
    if not proxy or urllib.request.proxy_bypass(origin.authority):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    login = basic_login(unquote(proxy.username), unquote(proxy.password or ""))
    return {"Proxy-Authorization": login}


def basic_login(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


@contextmanager
def _translated(origin: Origin) -> Iterator[None]:
    """Only an error's kind is passed on, since its text may repeat the request."""
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise StorageError(
            Reason.REASON_REJECTED,
            f"the certificate of {origin.authority} is not trusted: {error.verify_message}. Name "
            "its CA in AWS_CA_BUNDLE for S3, or in SSL_CERT_FILE for HTTPS.",
        ) from None
    except (http.client.InvalidURL, UnicodeError):
        raise StorageError(
            Reason.REASON_REJECTED,
            "the URL has a bad host or port, a space or a control character. Correct or "
            "percent-encode it.",
        ) from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise StorageError(
            Reason.REASON_UNAVAILABLE,
            f"the connection to {origin.authority} failed: {cause}. Check that the server is up "
            "and reachable.",
        ) from None
