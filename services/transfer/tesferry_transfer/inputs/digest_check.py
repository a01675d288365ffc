"""Checks a downloaded file against the digests that its store stated."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from tesferry.errors import StorageError
from tesferry.process.cancellation import CancelToken
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.filesystem.source import CHUNK
from tesferry_transfer.stores import checksums
from tesferry_transfer.stores.base import Download, NoSpansError, Span, Store
from tesferry_transfer.stores.checksums import Crc, ExpectedDigest, Hasher

NO_EVIDENCE = "none"
_MOST_DOWNLOADS = 6

# What a piece has computed as its bytes arrived, by algorithm.
Hashers = dict[str, Hasher]


def hashers_for(digests: Sequence[ExpectedDigest], *, is_one_piece: bool) -> Hashers:
    """Only CRCs can be joined from pieces. Any other digest of those needs a second pass."""
    return {
        digest.algorithm: checksums.new_hasher(digest.algorithm)
        for digest in digests
        if not digest.part_count and (is_one_piece or digest.algorithm.startswith("crc"))
    }


class DigestCheck:
    """Judges each download of one file into `fd`."""

    def __init__(self, store: Store, url: str, fd: int, cancel: CancelToken) -> None:
        self.warning = ""
        self.bytes_read = 0
        self._store = store
        self._url = url
        self._fd = fd
        self._cancel = cancel
        self._mismatches = 0

    def run(self, digests: Sequence[ExpectedDigest], pieces: Sequence[tuple[int, Hashers]]) -> str:
        """The evidence, from each piece's end and hashers. The first mismatches are retried."""
        size, computed = pieces[0]
        for end, hashers in pieces[1:]:
            length, size = end - size, end
            for algorithm, hasher in hashers.items():
                first = computed[algorithm]
                assert isinstance(first, Crc)
                assert isinstance(hasher, Crc)
                first.append(hasher, length)
        evidence = []
        for digest in digests:
            if digest.part_count:
                found = self._of_parts(digest)
            elif hasher_of_all := computed.get(digest.algorithm):
                found = hasher_of_all.digest()
            else:
                found = self._of_range(digest.algorithm, 0, size)
            if found == digest.value:
                evidence.append(digest.source)
            elif found:
                self._mismatch(digest, found, size)
        return ", ".join(evidence) or NO_EVIDENCE

    def _mismatch(self, digest: ExpectedDigest, found: bytes, size: int) -> None:
        if digest.is_presumed and self._is_what_is_stored(found, size):
            self.warning = (
                "its ETag is not the MD5 of the bytes that two downloads agreed on, so nothing "
                f"vouches for them. If this store's ETags are never MD5s, {digest.override}."
            )
            return
        self._mismatches += 1
        cause = "the network, a proxy or the stored copy is corrupt"
        if digest.source == checksums.METADATA:
            cause += ", or the object was edited, as through a mount, and kept its old metadata"
        is_final = self._mismatches >= _MOST_DOWNLOADS
        raise StorageError(
            Reason.REASON_DIGEST_MISMATCH if is_final else Reason.REASON_SOURCE_CHANGED,
            f"the downloaded bytes do not match the {digest.algorithm} digest in {digest.source}: "
            f"{cause}. If the digest is what is wrong, {digest.override}.",
        )

    def _is_what_is_stored(self, md5: bytes, size: int) -> bool:
        """Fetch the file in other requests, which a fault on the way would damage differently."""

        def chunks(spans: Iterable[Span | None]) -> Iterator[bytes | memoryview]:
            for span in spans:
                with self._store.read(self._url, span) as opened:
                    assert isinstance(opened, Download)
                    yield from opened.chunks

        bounds = pairwise(sorted({0, min(1, size), size}))
        try:
            found = checksums.digests_of(chunks(Span(*each, "") for each in bounds), ["md5"])
        except NoSpansError:
            found = checksums.digests_of(chunks([None]), ["md5"])
        return found == [md5]

    def _of_parts(self, digest: ExpectedDigest) -> bytes:
        """The digest of the parts' digests, or nothing if the store does not tell their sizes."""
        found = b""
        for sizes in digest.part_layouts():
            bounds = pairwise(accumulate(sizes, initial=0))
            parts = (self._of_range(digest.algorithm, start, end) for start, end in bounds)
            (found,) = checksums.digests_of(parts, [digest.algorithm])
            if found == digest.value:
                break
        return found

    def _of_range(self, algorithm: str, start: int, end: int) -> bytes:
        hasher = checksums.new_hasher(algorithm)
        for offset in range(start, end, CHUNK):
            self._cancel.check()
            hasher.update(os.pread(self._fd, min(CHUNK, end - offset), offset))
            self.bytes_read += CHUNK
        return hasher.digest()
