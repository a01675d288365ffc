"""An HTTP response, read from a socket as it arrives."""

import socket
import ssl
from collections.abc import Iterator
from email.utils import parsedate_to_datetime

import httptools

from tesferry.errors import StorageError
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.filesystem.source import CHUNK
from tesferry_transfer.scheduling.retries import AnswerError

_HEAD_BYTES = 256 * 1024
_READ_BYTES = 64 * 1024
_CUT_SHORT = "it was closed before the answer was whole"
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


class Response:
    """Constructing one reads the status and headers. `length` is the body's, if it is stated."""

    def __init__(self, connection: socket.socket, server: str, *, has_body: bool) -> None:
        self._connection = connection
        self._server = server
        self._message = message = _Message()
        self._parser = httptools.HttpResponseParser(message)
        message.parser = self._parser
        try:
            while not message.status:
                self._receive()
        except BaseException:
            self.close()
            raise
        self.status = message.status
        message.is_complete |= not has_body
        stated = self.header("Content-Length")
        self.length = int(stated) if stated else None

    @property
    def leaves_connection_ready(self) -> bool:
        return self._message.is_complete and self._message.keeps_alive

    def header(self, name: str) -> str:
        """A header's value, read as Latin-1, or ""."""
        return self._message.headers.get(name.lower().encode(), b"").decode("latin-1").strip()

    def last_modified_ns(self) -> int | None:
        try:
            return int(parsedate_to_datetime(self.header("Last-Modified")).timestamp()) * 10**9
        except (ValueError, OverflowError):
            return None

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The body as it was sent, in chunks that last until the next one is taken.

        A body that is cut short gives what came, then raises.
        """
        message = self._message
        taken = message.body_size
        yield message.take_body()
        if self.length and not message.is_complete:
            yield from self._unparsed(self.length - taken)
        while not message.is_complete:
            self._receive()
            yield message.take_body()

    def body(self, limit: int) -> bytes:
        """The body, or its start if it is longer than `limit`."""
        while not self._message.is_complete and self._message.body_size <= limit:
            self._receive()
        return self._message.take_body()

    def error(self, detail: str = "", reason: Reason.ValueType | None = None) -> StorageError:
        """The error that this response's status stands for."""
        reason = reason or _REASONS.get(self.status, Reason.REASON_REJECTED)
        message = f"{self._server} answered {self.status}{detail}. {_REMEDIES[reason]}"
        return AnswerError(reason, message, self.header("Retry-After"))

    def close(self) -> None:
        del self._message.parser  # They refer to each other, and would wait for the collector.

    def _unparsed(self, remaining: int) -> Iterator[memoryview]:
        """The rest of a body of known length, without the copies that the parser would make."""
        buffer = memoryview(bytearray(min(remaining, CHUNK)))
        while remaining:
            try:
                size = self._connection.recv_into(buffer[:remaining])
            except OSError as error:
                raise connection_error(error, self._server) from None
            if not size:
                raise self._broken(_CUT_SHORT)
            remaining -= size
            self._message.is_complete = not remaining
            yield buffer[:size]

    def _receive(self) -> None:
        try:
            data = self._connection.recv(_READ_BYTES)
            self._message.since_body += len(data)
            if data:
                self._parser.feed_data(data)
        except OSError as error:
            raise connection_error(error, self._server) from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise self._broken("its answer is not HTTP") from None
        if not data:
            if not self._message.ends_with_connection():
                raise self._broken(_CUT_SHORT)
            self._message.is_complete, self._message.keeps_alive = True, False
        if self._message.since_body > _HEAD_BYTES:
            raise self._broken("its headers are too large")

    def _broken(self, cause: str) -> StorageError:
        return connection_error(OSError(0, cause), self._server)


class _Message:
    """What the parser has found so far. It calls the `on_` methods."""

    parser: httptools.HttpResponseParser

    def __init__(self) -> None:
        self.status = self.body_size = self.since_body = 0
        self.is_complete = self.keeps_alive = False
        self.headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []

    def take_body(self) -> bytes:
        body, self._body, self.body_size = b"".join(self._body), [], 0
        return body

    def ends_with_connection(self) -> bool:
        framing = (b"content-length", b"transfer-encoding")
        return bool(self.status) and self.headers.keys().isdisjoint(framing)

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("a second answer to one request")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Trailers are of no use.
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) >= 200:  # A 1xx comes before the answer.
            self.status, self.keeps_alive = status, self.parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self._body.append(data)
        self.body_size += len(data)
        self.since_body = 0

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)


def connection_error(error: Exception, server: str) -> StorageError:
    """Only an error's kind is passed on, since its text may repeat the request."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return StorageError(
            Reason.REASON_REJECTED,
            f"the certificate of {server} is not trusted: {error.verify_message}. Name its CA in "
            "AWS_CA_BUNDLE for S3, or in REQUESTS_CA_BUNDLE for HTTPS.",
        )
    cause = "it fell silent" if isinstance(error, TimeoutError) else getattr(error, "strerror", "")
    return StorageError(
        Reason.REASON_UNAVAILABLE,
        f"the connection to {server} failed: {cause or type(error).__name__}. Check that the "
        "server is up and reachable.",
    )
