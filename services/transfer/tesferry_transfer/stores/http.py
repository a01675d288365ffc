"""HTTP and HTTPS as a store: GET and PUT of single files."""

import os
import string
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime
from functools import cache
from urllib.parse import quote, urljoin

from tesferry.errors import StorageError
from tesferry.process.cancellation import CancelToken
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.transfer_pb2 import Route
from tesferry_transfer.filesystem.file_info import FileInfo
from tesferry_transfer.filesystem.source import CHUNK, Source
from tesferry_transfer.stores.addresses import Guard
from tesferry_transfer.stores.base import Download, Page, Span, Store
from tesferry_transfer.stores.locators import Locator
from tesferry_transfer.stores.logins import Logins
from tesferry_transfer.stores.response import Response
from tesferry_transfer.stores.web import Connections, Origin, basic_login

_MOST_REDIRECTS = 20
# After the others a client may turn a PUT into a GET, whose success would prove nothing.
_REDIRECTS = {"GET": (301, 302, 303, 307, 308), "PUT": (307, 308)}
_HEADERS = {"User-Agent": "tesferry", "Accept": "*/*", "Accept-Encoding": "identity"}
# A date can tell two versions apart only if the file was not still being changed at that time.
_SETTLED = timedelta(minutes=1)


class HttpStore(Store):
    """`connections` must dial through `guard`."""

    route = Route.ROUTE_HTTP

    def __init__(self, connections: Connections, guard: Guard, cancel: CancelToken) -> None:
        self._connections = connections
        self._check_for_proxy = cache(guard.check_for_proxy)
        self._cancel = cancel
        self._logins = Logins()
        self._ca_file = os.environ.get("REQUESTS_CA_BUNDLE") or None

    def list(self, url: str, cursor: str = "") -> Page:
        raise StorageError(
            Reason.REASON_INVALID_TASK,
            "HTTP cannot list a directory. Give each file as its own input.",
        )

    def stat(self, url: str) -> FileInfo:
        # Not HEAD, which a URL that is signed for GET does not allow.
        with self._request("GET", url, {}) as response:
            version = _strong_validator(response)
            return FileInfo(response.length, version, response.last_modified_ns())

    @contextmanager
    def read(self, url: str, span: Span | None = None) -> Iterator[Download]:
        headers = {}
        if span:
            headers = {"Range": f"bytes={span.start}-{span.end - 1}", "If-Range": span.version}
        with self._request("GET", url, headers) as response:
            version = _strong_validator(response)
            if not span and response.status == 206:
                raise response.error(" with only part of the file")
            if span and (
                (response.status, version) != (206, span.version)
                or not response.header("Content-Range").startswith(f"bytes {span.start}-")
            ):
                raise response.error(" without resuming", Reason.REASON_SOURCE_CHANGED)
            yield Download(response.chunks(), response.length, version)

    def write(self, url: str, source: Source) -> None:
        with self._request("PUT", url, {"Content-Length": str(source.size)}, source) as response:
            response.body(CHUNK)

    def make_directory(self, url: str) -> None:
        """HTTP has no directories."""

    @contextmanager
    def _request(
        self, method: str, url: str, headers: dict[str, str], source: Source | None = None
    ) -> Iterator[Response]:
        """A 2xx response, after any redirects. Only the URL's own origin is sent the login."""
        first = hop = Locator.of(url)
        login = first.login or self._logins.for_http(first.server)
        for _ in range(_MOST_REDIRECTS + 1):
            origin = Origin(hop.server.scheme, hop.authority, self._ca_file)
            if self._connections.proxy_for(origin):
                self._check_for_proxy(hop.server.host)
            sent = _HEADERS | headers
            if login and hop.server == first.server:
                sent["Authorization"] = basic_login(login.user, login.password)
            target, body = _sendable(hop.target), source.chunks() if source else None
            with self._connections.request(
                origin, method, target, sent, body, cancel=self._cancel
            ) as response:
                if 200 <= response.status < 300:
                    yield response
                    return
                if response.status not in _REDIRECTS[method]:
                    raise response.error()
                hop = _redirected(hop, response)
        raise response.error(f" after {_MOST_REDIRECTS} redirects")


def _sendable(text: str, encoding: str = "utf-8") -> str:
    """Escapes only what cannot be sent, such as a space, since a signature covers the rest."""
    return quote(text, safe=string.punctuation, encoding=encoding)


def _redirected(hop: Locator, response: Response) -> Locator:
    # Response.header reads a header's bytes as Latin-1.
    if location := _sendable(response.header("Location").strip(), "latin-1"):
        with suppress(ValueError, StorageError):
            base = f"{hop.server.scheme}://{hop.authority}{hop.target}"
            following = Locator.of(urljoin(base, location))
            if following.server.scheme != "ftp":
                return following
    raise response.error(" with no HTTP URL to go to")


def _strong_validator(response: Response) -> str:
    """What If-Range may name, or "" if a download of this response must not be resumed."""
    if response.header("Accept-Ranges") == "none":
        return ""
    if etag := response.header("ETag"):
        return etag if etag.startswith('"') and etag.isprintable() else ""
    modified = response.header("Last-Modified")
    with suppress(ValueError, TypeError, OverflowError):
        age = parsedate_to_datetime(response.header("Date")) - parsedate_to_datetime(modified)
        if age >= _SETTLED and modified.isprintable():
            return modified
    return ""
