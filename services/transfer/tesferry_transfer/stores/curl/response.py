"""A response: its status and headers, and its body as it arrives."""

import time
from collections.abc import Iterator

import pycurl

from tesferry.errors import StorageError
from tesferry.process.cancellation import CancelToken
from tesferry.storage import aws, http_dates
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.scheduling.retries import AnswerError, NoAnswerError
from tesferry_transfer.stores.base import Sink
from tesferry_transfer.stores.curl import failures
from tesferry_transfer.stores.curl.connection import Connection
from tesferry_transfer.stores.curl.request import Request
from tesferry_transfer.stores.pace import Pace

_CANCEL_CHECK_SECONDS = 0.05
_BLANK_LINES = (b"\r\n", b"\n")
# Of any other header that is repeated, the last counts.
_LIST_HEADERS = {"repr-digest", "content-digest", "digest", "x-goog-hash", "warning"}


class Response:
    """`await_head` sets `status`, `headers` and `length`, which is the body's if it is stated.

    Every wait ends on cancellation, and when `timeout` seconds of waiting bring next to nothing.
    """

    def __init__(
        self, request: Request, connection: Connection, timeout: float, cancel: CancelToken | None
    ) -> None:
        self.request_headers = request.headers
        self.server = request.origin.authority
        self.url = f"{request.origin.scheme}://{self.server}{request.target}"
        self._connection = connection
        self._timeout = timeout
        self._cancel = cancel
        self._pace = Pace(self.server, timeout)

    def await_head(self, timeout: float) -> None:
        connection = self._connection
        try:
            while not (head := self._head()):
                if connection.has_ended:
                    raise connection.error or failures.broken(self.server, failures.CUT_SHORT)
                self._wait(min(timeout, self._timeout))
        except failures.BrokenConnectionError as error:
            raise (
                error if connection.header_lines else NoAnswerError(self.server, str(error))
            ) from None
        self._pace.waited = 0
        self.status: int = connection.curl.getinfo(pycurl.RESPONSE_CODE)
        self.headers = _parsed(head)
        length: int = connection.curl.getinfo(pycurl.CONTENT_LENGTH_DOWNLOAD_T)
        self.length = length if length >= 0 else None

    @property
    def bytes_sent(self) -> int:
        sent: int = self._connection.curl.getinfo(pycurl.SIZE_UPLOAD_T)
        return sent

    @property
    def is_rate_limit(self) -> bool:
        """Some servers, such as GitHub's, give one the status of a lasting refusal."""
        says_so = self.header("retry-after") or self.header("x-ratelimit-remaining") == "0"
        return bool(says_so) and self.status in (403, 413)

    def header(self, name: str) -> str:
        """The value, read as Latin-1, of the header with this lower-case name, or ""."""
        return self.headers.get(name, "")

    def time(self, name: str) -> int | None:
        """A header's date in seconds since 1970, if it has one."""
        return http_dates.parse(self.header(name))

    def shows_clock_skew(self) -> bool:
        """Whether the server's clock is so far from this machine's that signatures fail."""
        return aws.is_clock_skewed(self.header("date"))

    def last_modified_ns(self) -> int | None:
        seconds = self.time("last-modified")
        return None if seconds is None else seconds * 10**9

    def chunks(self, *, may_trickle: bool = False) -> Iterator[bytes]:
        """The body as it was sent. One that is cut short gives what came, then raises."""
        connection = self._connection
        if may_trickle:
            self._pace.enough = 1
        while True:
            if connection.body.arrived:
                self._pace.count(connection.body.arrived)
                yield connection.body.take()
            if connection.has_ended:
                break
            self._wait(self._timeout)
        if connection.error:
            raise connection.error

    def divert(self, sink: Sink) -> None:
        """Give the rest of the body to `sink` as it arrives. `chunks` then gives empty ones."""
        self._connection.body.sink = sink

    def body(self, limit: int, *, may_trickle: bool = False) -> bytes:
        """The body, or its start if it is longer than `limit`."""
        body = bytearray()
        for chunk in self.chunks(may_trickle=may_trickle):
            body += chunk
            if len(body) > limit:
                break
        return bytes(body)

    def error(
        self, detail: str = "", reason: Reason.ValueType | None = None, remedy: str = ""
    ) -> StorageError:
        """The error that this response stands for. By default its status decides."""
        retry_after = self.header("retry-after")
        if not reason and self.is_rate_limit:
            reason = Reason.REASON_UNAVAILABLE
        if not reason:
            reason, usual = failures.meaning(self.status)
            remedy = remedy or usual
        remedy = remedy or failures.REMEDIES[reason]
        message = f"{self.server} answered {self.status}{detail}. {remedy}"
        return AnswerError(reason, message, retry_after)

    def _head(self) -> list[bytes]:
        """The final header lines, once whole. A proxy's or a 1xx's come before, trailers after."""
        lines = self._connection.header_lines
        if not lines or self._connection.curl.getinfo(pycurl.RESPONSE_CODE) < 200:
            return []
        start = len(lines)
        while start and not lines[start - 1].startswith(b"HTTP/"):
            start -= 1
        for blank in _BLANK_LINES:
            if blank in lines[start:]:
                return lines[start : lines.index(blank, start) + 1]
        return []

    def _wait(self, timeout: float) -> None:
        if self._cancel:
            self._cancel.check()
        pace = self._pace
        pace.check()
        if pace.waited >= timeout:
            raise failures.broken(self.server, "it fell silent")
        started = time.monotonic()
        is_sending = self._connection.step(_CANCEL_CHECK_SECONDS)
        pace.waited = 0 if is_sending else pace.waited + time.monotonic() - started


def _parsed(lines: list[bytes]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for line in lines[:-1]:
        name, _, value = line.decode("latin-1").partition(":")
        name, value = name.lower(), value.strip()
        if name in headers and name in _LIST_HEADERS:
            value = f"{headers[name]}, {value}"
        headers[name] = value
    return headers
