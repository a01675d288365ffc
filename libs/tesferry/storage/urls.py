"""Storage URLs. S3 keys and file paths are literal; HTTP and FTP follow URL rules."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import quote

from tesferry.files import paths

SCHEMES = ("s3", "http", "https", "ftp", "file")
S3_BUCKET = re.compile(r"s3://[a-z0-9_][a-z0-9._-]{0,254}(?:/|\Z)", re.IGNORECASE | re.ASCII)
_LITERAL = ("s3", "file")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(?=/)")
_QUERY = re.compile(r"(?=[?#])")


class S3Object(NamedTuple):
    bucket: str
    key: str


def scheme(url: str) -> str:
    """The scheme in lower case: `file` for a bare absolute path, "" if there is none."""
    if url.startswith("/"):
        return "file"
    match = _SCHEME.match(url)
    return match[1].lower() if match else ""


def s3_object(url: str) -> S3Object:
    """Everything after the bucket and its slash is the key, `#`, `?` and `%` included."""
    bucket, _, key = url[len("s3://") :].partition("/")
    return S3Object(bucket, key)


def file_path(url: str) -> str:
    """The path of a `file:` URL or a bare path, literal. A host is ignored."""
    if url.startswith("/"):
        return url
    rest = url[len("file:") :]
    return "/" + rest[2:].partition("/")[2] if rest.startswith("//") else rest


def child(url: str, name: str) -> str:
    """The URL of relative path `name` in the directory at `url`. A query is kept."""
    if not name or scheme(url) in _LITERAL:
        return paths.join(url, name)
    base, query = _split_query(url)
    return paths.join(base, quote(name, errors="surrogateescape")) + query


def identity(url: str) -> str:
    """One spelling for all the URLs of one destination."""
    match scheme(url):
        case "file":
            return paths.normalise(file_path(url))
        case kind:
            return url if url.startswith(kind) else kind + url[len(kind) :]


def names_directory(url: str) -> bool:
    """Whether the URL can only be a directory: it ends in a slash, or is a whole bucket."""
    kind = scheme(url)
    if kind == "s3" and not s3_object(url).key:
        return True
    return (url if kind in _LITERAL else _split_query(url)[0]).endswith("/")


def redact(url: str) -> str:
    """The URL with its user info and query replaced, fit for a log or an error."""
    kind = scheme(url)
    if kind == "file":
        return url
    start, slashes, rest = url.partition("://") if kind else ("", "", url)
    if kind == "s3":
        bucket, slash, key = rest.partition("/")
        return f"{start}{slashes}{_without_user(bucket)}{slash}{key}"
    # An unescaped `/`, `?` or `#` in a password hides its `@` from a URL parser.
    may_have_user = "@" in rest and not rest.startswith("[")  # Without `@` the match is quadratic.
    if may_have_user and re.match(r"[^/?#@]*:(?!\d*(?:[/?#]|$)).*@", rest, re.DOTALL):
        rest = _without_user(rest)
    base, query = _split_query(rest)
    host, slash, path = base.partition("/")
    return f"{start}{slashes}{_without_user(host)}{slash}{path}{'?REDACTED' if query else ''}"


def is_local(address: str) -> bool:
    """Whether only this machine can reach a service's HOST:PORT or unix:PATH."""
    host = address.rpartition(":")[0].strip("[]")
    if address.startswith("unix:") or host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _without_user(authority: str) -> str:
    return "REDACTED@" + authority.rpartition("@")[2] if "@" in authority else authority


def _split_query(url: str) -> tuple[str, str]:
    base, *query = _QUERY.split(url, maxsplit=1)
    return base, "".join(query)
