"""Names one version of a source, from the store's answer to a read of it."""

import hashlib
import json
import time
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from tesferry.storage import urls
from tesferry.v1.transfer_pb2 import Route
from tesferry_transfer.filesystem.source import Source
from tesferry_transfer.stores import checksums
from tesferry_transfer.stores.base import Download

# Each signature's own parameter, and the others that it brings. None of them selects content.
_SIGNATURES = {
    "x-amz-signature": "x-amz-algorithm x-amz-credential x-amz-date x-amz-expires "
    "x-amz-signedheaders x-amz-security-token",
    "x-goog-signature": "x-goog-algorithm x-goog-credential x-goog-date x-goog-expires "
    "x-goog-signedheaders",
    "signature": "expires awsaccesskeyid googleaccessid key-pair-id policy x-amz-security-token",
    "sig": "se sip sp spr sr srt ss st sv si ske skoid sks skt sktid skv",
}
_BUCKET_ROUTES = (Route.ROUTE_S3, Route.ROUTE_GCS, Route.ROUTE_AZURE)
_WEB_ROUTES = (Route.ROUTE_HTTP, Route.ROUTE_DRS)
# Many web servers make an ETag of a file's size and its time in whole seconds.
_ETAG_STEP_NS = 2 * 10**9


@dataclass(frozen=True, slots=True)
class SourceVersion:
    """Equal keys mean equal bytes. `etag` is set if a conditional read can name this version."""

    key: str
    url: str
    etag: str
    size: int
    mtime_ns: int | None
    executable: bool

    @classmethod
    def of(
        cls, part: str, route: Route.ValueType, url: str, opened: Download | Source
    ) -> Self | None:
        """None if the store states no size, or nothing that changes whenever the bytes do."""
        if isinstance(opened, Source):
            # A bucket mount makes up inode numbers and change times, and a copy would fill holes.
            is_sparse = opened.status.st_blocks * 512 < opened.size // 2
            version = opened.info.version if route == Route.ROUTE_FILE and not is_sparse else ""
            location, etag = "", ""
            mtime_ns, executable = opened.info.mtime_ns, opened.info.executable
        else:
            location, etag = _location(route, opened.location), _strong_etag(route, opened)
            if version := etag or _strong_digest(opened):
                version += opened.catalog_digest
            mtime_ns, executable = opened.mtime_ns, opened.executable
        if not version or not opened.size:
            return None
        if route == Route.ROUTE_S3:  # An ETag covers no metadata, and an uploader can forge an MD5.
            version += f" {mtime_ns} {executable}"
        key = f"{name_hash(part, url)}-{_hash(part, _name(url), location, version, opened.size)}"
        return cls(key, urls.redact(url), etag, opened.size, mtime_ns, executable)


def name_hash(part: str, url: str) -> str:
    """How the keys of all of a URL's versions start."""
    return _hash(part, _name(url))[:16]


def _hash(*fields: str | int) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def _name(url: str) -> str:
    """The URL without what differs each time that it is signed."""
    if urls.scheme(url) not in ("http", "https"):
        return urls.identity(url)
    base, _, query = url.partition("#")[0].partition("?")
    parameters = [(each.partition("=")[0].lower(), each) for each in query.split("&")]
    signing = {
        dropped
        for name, _ in parameters
        if name in _SIGNATURES
        for dropped in (name, *_SIGNATURES[name].split())
    }
    return f"{base}?{'&'.join(each for name, each in parameters if name not in signing)}"


def _location(route: Route.ValueType, answered: str) -> str:
    """An ETag means something only at the URL that gave it, which a redirect may change."""
    if route not in _WEB_ROUTES:
        return answered
    names = {each.partition("=")[0].lower() for each in urlsplit(answered).query.split("&")}
    return answered.partition("?")[0] if names & _SIGNATURES.keys() else answered


def _strong_etag(route: Route.ValueType, download: Download) -> str:
    """Never a date, as in FTP or Last-Modified: a writer can set that."""
    if route in _BUCKET_ROUTES:
        return "" if download.version.startswith("W/") else download.version
    now_ns = download.server_seconds * 10**9 if download.server_seconds else time.time_ns()
    is_settled = now_ns - (download.mtime_ns or 0) > _ETAG_STEP_NS
    is_etag = route in _WEB_ROUTES and download.version.startswith('"')
    return download.version if is_etag and is_settled else ""


def _strong_digest(download: Download) -> str:
    """One that the server states and the download is checked against, and no uploader's word."""
    for digest in download.digests:
        is_servers = digest.source != checksums.METADATA and not digest.part_count
        if is_servers and digest.algorithm in ("sha256", "sha512"):
            return f"{digest.algorithm}:{digest.value.hex()}"
    return ""
