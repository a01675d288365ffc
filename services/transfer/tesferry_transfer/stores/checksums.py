"""The digests that servers state for a file, and the algorithms to compute them."""

import base64
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tesferry.files.crc import Crc
from tesferry.v1.config_pb2 import DIGEST_KIND_CHECKSUM, DIGEST_KIND_ETAG, DIGEST_KIND_METADATA
from tesferry_transfer.stores.curl.client import Response

# The user metadata of tesferry's uploads: `ALGORITHM:BASE64`, of the whole file.
METADATA = "x-amz-meta-tesferry-digest"

# The bytes in each algorithm's digest. Of several that are offered, the first here is used.
_SIZES = {
    "crc64nvme": 8,
    "crc32c": 4,
    "crc32": 4,
    "sha256": 32,
    "sha1": 20,
    "sha512": 64,
    "md5": 16,
}
_S3_HEADERS = {f"x-amz-checksum-{algorithm}": algorithm for algorithm in _SIZES}
_LIST_HEADERS = ("repr-digest", "content-digest", "digest", "x-goog-hash")
_CHECKSUM_HEADERS = frozenset([*_S3_HEADERS, *_LIST_HEADERS, "content-md5"])
_LIST_ITEM = re.compile(r"([\w-]+)\s*=\s*:?([A-Za-z0-9+/=]+)")
_SPELLINGS = {"sha-256": "sha256", "sha-512": "sha512", "sha": "sha1"}
_MD5_ETAG = re.compile(r'"?([0-9a-fA-F]{32})(?:-([1-9][0-9]{0,3}|10000))?"?')
_SERVERS_WITH_MD5_ETAGS = ("AmazonS3", "MinIO")


class Hasher(Protocol):
    def update(self, data: bytes | memoryview, /) -> None: ...
    def digest(self) -> bytes: ...


@dataclass(frozen=True, slots=True)
class ExpectedDigest:
    """A digest of a whole file, from the header that `source` names.

    `override` tells how to ignore it. One that `is_presumed` only looks like a digest. One with a
    `part_count` is the digest of its parts' digests, and `part_layouts` gives their likely sizes.
    One in user metadata can outlive its bytes, and is `overruled_by` a match with the store's own.
    """

    algorithm: str
    value: bytes
    source: str
    override: str
    is_presumed: bool = False
    part_count: int = 0
    part_layouts: Callable[[], Iterable[Sequence[int]]] = tuple
    overruled_by: "ExpectedDigest | None" = None


class DigestPolicy:
    """Chooses what a download is checked against. The config key `setting` lists the `ignored`."""

    def __init__(self, ignored: Collection[int], setting: str, *, is_s3: bool) -> None:
        self._ignored = set(ignored)
        self._is_s3 = is_s3
        self._overrides = {
            kind: f"add `{kind}` to {setting}" for kind in ("checksum", "etag", "metadata")
        }

    def offered_by(self, response: Response, *, use_metadata: bool = True) -> list[ExpectedDigest]:
        """The server's best checksum and tesferry's own digest. An ETag serves if neither does."""
        checksum, etag = self._best_checksum(response), self._from_etag(response.header("etag"))
        algorithm, _, text = response.header(METADATA).partition(":")
        use_metadata &= DIGEST_KIND_METADATA not in self._ignored
        if use_metadata and (value := _decoded(algorithm, text)):
            override = self._overrides["metadata"]
            own = ExpectedDigest(
                algorithm, value, METADATA, override, overruled_by=checksum or etag
            )
            # A checksum of parts costs requests of its own, so it is the last choice.
            return [checksum, own] if checksum and not checksum.part_count else [own]
        if checksum:
            return [checksum]
        is_known = response.header("server") in _SERVERS_WITH_MD5_ETAGS
        if etag and not etag.part_count and (is_known or self._is_s3) and _has_md5_etag(response):
            return [replace(etag, is_presumed=not is_known)]
        return []

    def in_listing(self, etag: str) -> list[ExpectedDigest]:
        """A listed ETag, if it looks like an MD5. Only a match proves anything."""
        digest = self._from_etag(etag)
        return [digest] if digest and not digest.part_count else []

    def _best_checksum(self, response: Response) -> ExpectedDigest | None:
        if DIGEST_KIND_CHECKSUM in self._ignored or _CHECKSUM_HEADERS.isdisjoint(response.headers):
            return None
        return min(
            (each for each in self._checksums(response) if self._is_s3 or not each.part_count),
            key=lambda each: (each.part_count, list(_SIZES).index(each.algorithm)),
            default=None,
        )

    def _checksums(self, response: Response) -> Iterator[ExpectedDigest]:
        override = self._overrides["checksum"]
        for header, algorithm in _S3_HEADERS.items():
            text, _, count = response.header(header).partition("-")
            if value := _decoded(algorithm, text):
                if re.fullmatch("[0-9]{1,5}", count) and 0 < int(count) <= 10_000:
                    yield ExpectedDigest(algorithm, value, header, override, part_count=int(count))
                elif not count and _covers_whole_object(response, algorithm):
                    yield ExpectedDigest(algorithm, value, header, override)
        for header in _LIST_HEADERS:
            for name, text in _LIST_ITEM.findall(response.header(header)):
                algorithm = _SPELLINGS.get(name.lower(), name.lower())
                if value := _decoded(algorithm, text):
                    yield ExpectedDigest(algorithm, value, header, override)
        if value := _decoded("md5", response.header("content-md5")):
            yield ExpectedDigest("md5", value, "content-md5", override)

    def _from_etag(self, etag: str) -> ExpectedDigest | None:
        if DIGEST_KIND_ETAG in self._ignored or not (match := _MD5_ETAG.fullmatch(etag)):
            return None
        value, override = bytes.fromhex(match[1]), self._overrides["etag"]
        return ExpectedDigest("md5", value, "etag", override, part_count=int(match[2] or 0))


def as_version(digests: Iterable[ExpectedDigest]) -> str:
    """A SHA-256 or SHA-512 that a server states, and that is no uploader's word, or ""."""
    for digest in digests:
        is_servers = digest.source != METADATA and not digest.part_count
        if is_servers and digest.algorithm in ("sha256", "sha512"):
            return f"{digest.algorithm}:{digest.value.hex()}"
    return ""


def new_hasher(algorithm: str) -> Hasher:
    if algorithm.startswith("crc"):
        return Crc(algorithm)
    return hashlib.new(algorithm, usedforsecurity=False)


def digests_of(chunks: Iterable[bytes | memoryview], algorithms: Iterable[str]) -> list[bytes]:
    hashers = [new_hasher(algorithm) for algorithm in algorithms]
    for chunk in chunks:
        for hasher in hashers:
            hasher.update(chunk)
    return [hasher.digest() for hasher in hashers]


def digest_of(chunks: Iterable[bytes | memoryview], algorithm: str) -> bytes:
    return digests_of(chunks, [algorithm])[0]


def in_base64(digest: bytes) -> str:
    return base64.b64encode(digest).decode()


def _has_md5_etag(response: Response) -> bool:
    """False for the kinds of object whose ETag only looks like an MD5."""
    return (
        response.header("x-amz-server-side-encryption") in ("", "AES256")
        and not response.header("x-amz-server-side-encryption-customer-algorithm")
        and response.header("x-amz-storage-class") != "EXPRESS_ONEZONE"
    )


def _covers_whole_object(response: Response, algorithm: str) -> bool:
    """Some stores leave the number of parts off a checksum of parts."""
    if kind := response.header("x-amz-checksum-type"):
        return kind == "FULL_OBJECT"
    return algorithm == "crc64nvme" or "-" not in response.header("etag")


def _decoded(algorithm: str, text: str) -> bytes:
    """The digest, or nothing if it is malformed or of an unknown algorithm.

    Base64 is the standard, but some servers send hexadecimal.
    """
    if not (text and (size := _SIZES.get(algorithm))):
        return b""
    try:
        is_hex = len(text) == 2 * size and not text.endswith("=")
        value = bytes.fromhex(text) if is_hex else base64.b64decode(text, validate=True)
    except ValueError:
        return b""
    return value if len(value) == size else b""
