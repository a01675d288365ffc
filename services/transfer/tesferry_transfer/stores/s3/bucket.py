"""Signed requests to one bucket, and the meaning of S3's errors."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

from tesferry.errors import StorageError
from tesferry.limits import MIB
from tesferry.process.cancellation import CancelToken
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.stores.response import Response
from tesferry_transfer.stores.s3 import signature
from tesferry_transfer.stores.s3.settings import Settings
from tesferry_transfer.stores.web import Connections

_DOCUMENT_BYTES = 16 * MIB
_WORD = re.compile(r"[\w.-]{1,64}", re.ASCII)
_STALE_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_REASONS = dict.fromkeys(_STALE_KEYS, Reason.REASON_ACCESS_DENIED) | {
    "RequestTimeout": Reason.REASON_UNAVAILABLE,
    "IncompleteBody": Reason.REASON_UNAVAILABLE,
    "InternalError": Reason.REASON_UNAVAILABLE,
    "SlowDown": Reason.REASON_UNAVAILABLE,
    "OperationAborted": Reason.REASON_UNAVAILABLE,
    "XAmzContentSHA256Mismatch": Reason.REASON_SOURCE_CHANGED,
}


class Payload(NamedTuple):
    """A request's body. Its hash is signed, so the server refuses any other bytes."""

    data: bytes | Iterable[bytes]
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> "Payload":
        return cls(data, len(data), hashlib.sha256(data).hexdigest())


class Bucket:
    def __init__(self, name: str, settings: Settings, connections: Connections) -> None:
        self._name = name
        self._settings = settings
        self._connections = connections
        self._address = settings.address(name)

    @contextmanager
    def request(
        self,
        method: str,
        key: str,
        *,
        cancel: CancelToken | None,
        query: Mapping[str, str] = {},
        headers: Mapping[str, str] = {},
        payload: Payload | None = None,
    ) -> Iterator[Response]:
        """A successful response. Header names are given in lower case."""
        address, keys = self._address, self._settings.keys()
        path = f"{address.path}/{quote(key)}" if key else address.path or "/"
        canonical = "&".join(f"{name}={quote(query[name], safe='')}" for name in sorted(query))
        headers = signature.signed(
            method,
            path,
            canonical,
            {"host": address.origin.authority, **headers},
            payload.sha256 if payload else signature.EMPTY_SHA256,
            keys,
            address.region,
            address.service,
        )
        del headers["host"]
        if method in ("PUT", "POST"):
            headers["content-length"] = str(payload.size if payload else 0)
        target = f"{path}?{canonical}" if canonical else path
        with self._connections.request(
            address.origin, method, target, headers, payload and payload.data, cancel=cancel
        ) as response:
            if not 200 <= response.status < 300:
                raise self._refusal(response, keys, address.region)
            yield response

    def _refusal(self, response: Response, keys: signature.Keys, region: str) -> StorageError:
        try:
            details = ElementTree.fromstring(response.body(MIB))
        except ElementTree.ParseError:
            details = ElementTree.Element("Error")
        code = details.findtext("{*}Code", "")
        home = response.header("x-amz-bucket-region") or details.findtext("{*}Region", "")
        if response.status in (301, 307, 400) and home != region and _WORD.fullmatch(home):
            self._address = self._settings.address(self._name, home)
            return response.error(f", since the bucket is in {home}", Reason.REASON_UNAVAILABLE)
        if code in _STALE_KEYS and self._settings.replace_keys(keys):
            return response.error(" to keys that have been rotated", Reason.REASON_UNAVAILABLE)
        return _error(response, code)


def document(response: Response, kind: str) -> ElementTree.Element:
    """A response's XML. S3 can report a failure inside a response whose status is 200."""
    try:
        root = ElementTree.fromstring(response.body(_DOCUMENT_BYTES).lstrip())
    except ElementTree.ParseError:
        raise response.error(" with broken XML", Reason.REASON_UNAVAILABLE) from None
    if root.tag.rpartition("}")[2] == "Error":
        raise _error(response, root.findtext("{*}Code", ""))
    if root.tag.rpartition("}")[2] != kind:
        raise not_s3(response)
    return root


def not_s3(response: Response) -> StorageError:
    """A login page or a wrong ingress can answer 200 to anything, and store nothing."""
    return response.error(", but not as an S3 server does", Reason.REASON_REJECTED)


def _error(response: Response, code: str) -> StorageError:
    # The code alone is passed on: the rest of an error document can hold the access key.
    return response.error(f" {code}" if _WORD.fullmatch(code) else "", _REASONS.get(code))
