"""A DRS server's description of an object. Any host may have written it, so it is not trusted."""

import base64
import re
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tesferry.errors import StorageError, quoted
from tesferry.storage import urls
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.stores.checksums import ExpectedDigest, new_hasher

_MOST_METHODS_OF_A_KIND = 8
# The first that an object has is used. The others of the standard, such as `etag`, are no digests.
_ALGORITHMS = ("sha256", "sha512", "sha1", "md5", "crc32c", "crc32")
_WEB = ("https", "http")
_SCHEMES = (*_WEB, "s3", "gs", "az", "ftp")
_HEADER = re.compile(r"([\w-]+)\s*:\s*([ -~]*)", re.ASCII)
_OWN_HEADERS = {
    *"accept-encoding connection content-length host if-range range transfer-encoding".split()
}

OVERRIDE = "add `checksum` to IgnoreDigests of the server's DRS entry"


class Access(NamedTuple):
    """A URL, and the headers that its own server is sent."""

    url: str
    headers: dict[str, str]

    def __repr__(self) -> str:
        return "Access(REDACTED)"


class Description(NamedTuple):
    """`ways` to the bytes are in the order to try them. A text is an access id."""

    size: int | None
    digest: ExpectedDigest | None
    ways: list[Access | str]


def description(document: dict[str, Any]) -> Description:
    if document.get("contents") and not document.get("access_methods"):
        raise StorageError(
            Reason.REASON_INVALID_TASK,
            "it is a bundle, which DRS has deprecated. Give each of its objects as its own input.",
        )
    stated = str(document.get("size"))  # Protobuf's JSON gives a large number as a string.
    size = int(stated) if re.fullmatch("[0-9]{1,19}", stated) else None
    methods = _mappings(document.get("access_methods"))
    return Description(size, _digest(document), _ways(methods))


def access(document: Any) -> Access | None:
    """None if there is no URL that may be read, which a local file's never is."""
    url = document.get("url") if isinstance(document, dict) else None
    if not (isinstance(url, str) and url.isprintable() and urls.scheme(url) in _SCHEMES):
        return None
    lines = document.get("headers") or []
    if isinstance(lines, dict):  # The standard's own example has this form.
        lines = [f"{name}: {value}" for name, value in lines.items()]
    matches = (_HEADER.fullmatch(str(line)) for line in (lines if type(lines) is list else [lines]))
    headers = {match[1].lower(): match[2] for match in matches if match}
    return Access(url, {name: headers[name] for name in headers.keys() - _OWN_HEADERS})


def _ways(methods: list[dict[str, Any]]) -> list[Access | str]:
    """A bucket's own URL comes last, since it needs credentials for that bucket."""
    remote = [method for method in methods if method.get("type") != "file"]
    direct = [found for method in remote if (found := access(method.get("access_url")))]
    ids = [found for method in remote if isinstance(found := method.get("access_id"), str)]
    web = [each for each in direct if urls.scheme(each.url) in _WEB]
    others = [each for each in direct if urls.scheme(each.url) not in _WEB]
    most = _MOST_METHODS_OF_A_KIND
    ways: list[Access | str] = [*web[:most], *filter(None, ids[:most]), *others[:most]]
    if not ways:
        kinds = ", ".join(sorted({str(method.get("type")) for method in methods})) or "none"
        raise StorageError(
            Reason.REASON_NOT_ALLOWED,
            f"no access method of it can be used; the server offers {quoted(kinds)}. Ask its owner "
            f"for a URL of one of these kinds: {', '.join(_SCHEMES)}.",
        )
    return ways


def _digest(document: dict[str, Any]) -> ExpectedDigest | None:
    offered = {
        str(each.get("type")).lower().replace("-", ""): str(each.get("checksum"))
        for each in _mappings(document.get("checksums"))
    }
    for algorithm in filter(offered.__contains__, _ALGORITHMS):
        # The standard says hex. Some servers pass on their cloud's base64.
        for decode in (bytes.fromhex, partial(base64.b64decode, validate=True)):
            with suppress(ValueError):
                value = decode(offered[algorithm])
                if len(value) == len(new_hasher(algorithm).digest()):
                    return ExpectedDigest(algorithm, value, f"drs {algorithm}", OVERRIDE)
    return None


def _mappings(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
