"""An HTTP/1.1 proxy on loopback that records requests and breaks those that a test chooses.

    def throttle_heads(request):
        return answer(503) if request.method == "HEAD" else None

    with fault_proxy(s3.endpoint, throttle_heads) as proxy:
        config = {"GenericS3": [bucket.entry(Endpoint=proxy.endpoint)]}

A rule maps a `Request` to a fault, or to None to let it pass. It runs on the connection's own
thread, so it may sleep, and `proxy.rule` may be replaced at any time. Bodies are streamed. The
Host header is passed on as it came, so S3 signatures hold.
"""

import itertools
import socket
import struct
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

CHUNK = 256 * 1024
HOP_BY_HOP = {"connection", "keep-alive", "expect"}


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: Message
    time: float = field(default_factory=time.monotonic)

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))


def first(count, fault, method="GET"):
    """A rule that gives a fault to the first requests of a method."""
    numbers = itertools.count()
    return lambda request: fault if request.method == method and next(numbers) < count else None


def answer(status, headers=None, body=b""):
    """Reply without asking the server."""

    def fault(exchange):
        for _ in exchange.request_body():
            pass
        exchange.reply(status, {"Content-Length": len(body)} | (headers or {}), [body])

    return fault


def s3_error(status, code, headers=None, *, message=""):
    document = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return answer(status, headers, document.encode())


def edit(headers=None, *, status=None, body=None):
    """Change the server's reply. A header of None is removed; `body` maps bytes to bytes."""

    def fault(exchange):
        with exchange.forward() as (real_status, real_headers, chunks):
            changes = dict(headers or {})
            if body:
                chunks = [body(b"".join(chunks))]
                changes["Content-Length"] = len(chunks[0])
            changed = {name.lower() for name in changes}
            kept = [(name, value) for name, value in real_headers if name.lower() not in changed]
            added = [(name, value) for name, value in changes.items() if value is not None]
            exchange.reply(status or real_status, kept + added, chunks)

    return fault


def reset(after=None):
    """Reset the connection: at once, or when the server has acted and `after` bytes are relayed."""
    return _interrupt(after, lambda exchange: exchange.reset())


def truncate(after):
    """Relay the headers and `after` bytes of the body, then close the connection in good order."""
    return _interrupt(after, lambda exchange: None)


def stall(after=None, seconds=None):
    """Fall silent, at once or after so many bytes, for `seconds` or until the client gives up."""
    return _interrupt(after, lambda exchange: exchange.await_hang_up(seconds))


def trickle(*, headers=False, seconds=0.05):
    """Relay the body, or all of the reply, a byte at a time with a pause after each."""

    def slowly(chunks):
        for chunk in chunks:
            for byte in chunk:
                yield bytes([byte])
                time.sleep(seconds)

    def fault(exchange):
        with exchange.forward() as (status, real_headers, chunks):
            if headers:  # A header line may have 64 KiB.
                for byte in slowly([b"HTTP/1.1 200 OK\r\nPadding: " + b"x" * 60_000]):
                    exchange.wfile.write(byte)
            exchange.reply(status, real_headers, slowly(chunks))

    return fault


def flip_bit(position=0, *, in_request=False):
    """Change one bit of the reply's body or the request's, at `position` modulo a chunk's size."""

    def flipped(chunks):
        for number, chunk in enumerate(chunks):
            if number == 0 and chunk:
                chunk = bytearray(chunk)
                chunk[position % len(chunk)] ^= 1
            yield chunk

    def fault(exchange):
        with exchange.forward(flipped if in_request else iter) as (status, headers, chunks):
            exchange.reply(status, headers, chunks if in_request else flipped(chunks))

    return fault


def at_first(count, fault, matches=lambda request: True, *, otherwise=lambda request: None):
    """A rule that gives `fault` to so many requests that match, and leaves the rest to another."""
    faults = iter([fault] * count)
    return lambda request: (matches(request) and next(faults, None)) or otherwise(request)


def _interrupt(after, ending):
    def fault(exchange):
        if after is not None:
            with exchange.forward() as (status, headers, chunks):
                exchange.reply(status, headers, _first_bytes(chunks, after))
        exchange.close_connection = True
        ending(exchange)

    return fault


def _first_bytes(chunks, count):
    for chunk in chunks:
        yield chunk[:count]
        count -= len(chunk)
        if count <= 0:
            return


class _Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError, HTTPException):  # Either side may hang up at any point.
            super().handle()

    def do_GET(self):
        # `self.path` has lost any doubled slash at its start.
        self.target = self.requestline.split()[1]
        request = Request(self.command, self.target, self.headers)
        self.server.requests.append(request)
        (self.server.rule(request) or edit())(self)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = do_GET

    def log_message(self, *arguments):
        pass

    def request_body(self):
        """The body as it is on the wire, chunk framing included."""
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            yield from self._read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int((line := self._line()).partition(b";")[0], 16):
            yield line
            yield from self._read(size + 2)
        while line != b"\r\n":
            yield line
            line = self._line()
        yield line

    @contextmanager
    def forward(self, change=iter):
        """The server's status, headers and chunks of body. `change` maps the request's chunks."""
        with closing(HTTPConnection(self.server.upstream)) as upstream:
            upstream.putrequest(
                self.command, self.target, skip_host=True, skip_accept_encoding=True
            )
            for name, value in self.headers.items():
                if name.lower() not in HOP_BY_HOP:
                    upstream.putheader(name, value)
            upstream.endheaders()
            for chunk in change(self.request_body()):
                upstream.send(chunk)
            with upstream.getresponse() as response:
                dropped = HOP_BY_HOP | {"transfer-encoding"}
                headers = [pair for pair in response.getheaders() if pair[0].lower() not in dropped]
                yield response.status, headers, iter(lambda: response.read1(CHUNK), b"")
                # Pass on the end of a reply that fell short of its Content-Length.
                self.close_connection |= bool(response.length)

    def reply(self, status, headers, chunks):
        headers = list(headers.items() if isinstance(headers, dict) else headers)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        if not any(name.lower() == "content-length" for name, _ in headers):
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            for chunk in chunks:
                self.wfile.write(chunk)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()

    def await_hang_up(self, seconds):
        self.connection.settimeout(seconds)
        while self.connection.recv(CHUNK):
            pass

    def _read(self, count):
        while count:
            if not (chunk := self.rfile.read(min(count, CHUNK))):
                raise ConnectionAbortedError
            count -= len(chunk)
            yield chunk

    def _line(self):
        if not (line := self.rfile.readline()):
            raise ConnectionAbortedError
        return line


class Proxy(ThreadingHTTPServer):
    request_queue_size = 1024
    daemon_threads = False

    def __init__(self, upstream, rule, tls):
        super().__init__(("127.0.0.1", 0), _Exchange)
        if tls:
            self.socket = tls.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.upstream = urlsplit(upstream).netloc
        self.rule = rule
        self.requests = []
        self._connections = set()

    def seen(self, method):
        """The requests so far with this method."""
        return [request for request in self.requests if request.method == method]

    def hang_up(self):
        """End every open connection, stalled ones too."""
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def process_request(self, request, client_address):
        self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        self._connections.discard(request)
        super().shutdown_request(request)


@contextmanager
def fault_proxy(upstream, rule=lambda request: None, *, tls=None):
    """A running proxy in front of the plain HTTP server at the URL `upstream`.

    With `tls`, a server's SSLContext, the proxy itself speaks HTTPS.
    """
    with Proxy(upstream, rule, tls) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            thread.join()
            proxy.hang_up()
