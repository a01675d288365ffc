"""Fills a local file from a store or the cache, and checks it against the store's digests.

A download runs in parallel where that helps, and resumes where it can.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from tesferry.errors import StorageError, quoted
from tesferry.files.crc import Crc
from tesferry.limits import MIB
from tesferry.process.cancellation import CancelToken
from tesferry.storage import urls
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.cache.entries import EntryRecord, Fill, SourceVersion, source_version
from tesferry_transfer.cache.input_cache import TaskCache
from tesferry_transfer.filesystem.source import CHUNK, FileInfo, Source, make_empty, write_at
from tesferry_transfer.scheduling.call import Call
from tesferry_transfer.scheduling.jobs import Item
from tesferry_transfer.scheduling.retries import GaveUpError, TooSlowError
from tesferry_transfer.stores import checksums
from tesferry_transfer.stores.base import Download, NoSpansError, Span, Store
from tesferry_transfer.stores.checksums import ExpectedDigest, Hasher

NO_EVIDENCE = "none"
_MOST_DOWNLOADS = 6

# What a piece has computed as its bytes arrived, by algorithm.
Hashers = dict[str, Hasher]

# It gets a file's first MiB, and raises if the rest is of no use and must not enter the cache.
Vet = Callable[[bytes], None]

# The other pieces start when the first has ended, so it is short.
_FIRST_PIECE = 4 * MIB


def hashers_for(digests: Sequence[ExpectedDigest], *, is_one_piece: bool) -> Hashers:
    """Only CRCs can be joined from pieces. Any other digest of those needs a second pass."""
    return {
        digest.algorithm: checksums.new_hasher(digest.algorithm)
        for digest in digests
        if not digest.part_count and (is_one_piece or digest.algorithm.startswith("crc"))
    }


class Mismatch(NamedTuple):
    expected: ExpectedDigest
    found: bytes


class DigestCheck:
    """Judges each download of one file into `fd`."""

    def __init__(self, store: Store, url: str, fd: int, cancel: CancelToken) -> None:
        self.warning = ""
        self.digest = ""
        """One that the file was last found to match, as `FileResult.digest` spells it."""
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
        outcome = self.compare(digests, size, computed)
        if isinstance(outcome, str):
            return outcome or NO_EVIDENCE
        if self.is_opaque_etag(outcome, size):
            return NO_EVIDENCE
        raise self._error(outcome.expected)

    def compare(
        self, digests: Sequence[ExpectedDigest], size: int, computed: Hashers
    ) -> str | Mismatch:
        """The sources of the digests that the file matches, or else the first mismatch."""
        evidence: dict[str, ExpectedDigest] = {}
        self.digest = ""
        for digest in digests:
            found, stored = self._digest_like(digest, size, computed), digest.overruled_by
            if found == digest.value:
                evidence[digest.source] = digest
            elif stored and self._digest_like(stored, size, computed) == stored.value:
                evidence[stored.source] = stored
                self.warning = (
                    f"its {digest.source} is left from an earlier version, and is ignored, since "
                    f"the bytes match the store's own {stored.source}."
                )
            elif found:
                return Mismatch(digest, found)
        if best := min(evidence.values(), key=lambda each: each.part_count, default=None):
            parts = f"-{best.part_count}" if best.part_count else ""
            self.digest = f"{best.algorithm}:{best.value.hex()}{parts}"
        return ", ".join(evidence)

    def is_opaque_etag(self, mismatch: Mismatch, size: int) -> bool:
        """Whether the ETag is no MD5 after all, since another download gives the same bytes."""
        if not (mismatch.expected.is_presumed and self._is_what_is_stored(mismatch.found, size)):
            return False
        self.warning = (
            "its ETag is not the MD5 of the bytes that two downloads agreed on, so nothing "
            f"vouches for them. If this store's ETags are never MD5s, {mismatch.expected.override}."
        )
        return True

    def _digest_like(self, digest: ExpectedDigest, size: int, computed: Hashers) -> bytes:
        if digest.part_count:
            return self._of_parts(digest)
        if hasher := computed.get(digest.algorithm):
            return hasher.digest()
        return self._of_range(digest.algorithm, 0, size)

    def _error(self, digest: ExpectedDigest) -> StorageError:
        self._mismatches += 1
        cause = "the network, a proxy or the stored copy is corrupt"
        if digest.source == checksums.METADATA:
            cause += ", or the object was edited, as through a mount, and kept its old metadata"
        is_final = self._mismatches >= _MOST_DOWNLOADS
        return StorageError(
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
            return md5 == checksums.digest_of(chunks(Span(*each, "") for each in bounds), "md5")
        except NoSpansError:
            return md5 == checksums.digest_of(chunks([None]), "md5")

    def _of_parts(self, digest: ExpectedDigest) -> bytes:
        """The digest of the parts' digests, or nothing if the store does not tell their sizes."""
        found = b""
        for sizes in digest.part_layouts():
            bounds = pairwise(accumulate(sizes, initial=0))
            parts = (self._of_range(digest.algorithm, start, end) for start, end in bounds)
            found = checksums.digest_of(parts, digest.algorithm)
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


@dataclass(slots=True)
class _Piece:
    """Bytes `offset` up to `end` have yet to arrive. An `end` of None is the stream's own."""

    offset: int
    end: int | None
    hashers: Hashers = field(default_factory=dict)

    @property
    def remaining(self) -> int:
        return 0 if self.end is None else self.end - self.offset


class Downloader:
    """Downloads one file. After `run`, it holds every byte of one version of the source.

    `info` has its time and mode, and `evidence` names the digests that it matched.
    """

    def __init__(self, store: Store, url: str, fd: int, call: Call, vet: Vet | None = None) -> None:
        self._vet = vet
        self.size = 0
        self.info = FileInfo(None)
        self.evidence = NO_EVIDENCE
        self.warning = self.digest = ""
        self._store = store
        self._url = url
        self._fd = fd
        self._call = call
        self._received = 0
        self._version = ""
        self._pieces: list[_Piece] | None = None
        self._digests: Sequence[ExpectedDigest] = ()
        self._check = DigestCheck(store, url, fd, call.cancel)
        self._is_trickling = False
        self._may_split = store.splits_downloads
        # The kernel lets one thread write to a file at a time, and has the others spin.
        self._writing = threading.Lock()

    def run(self) -> None:
        """Progress resets the retry budget, unless the server only trickles."""
        furthest = 0
        while True:
            try:
                self._call.retrier.run(self._store.route, self._attempt)
                break
            except GaveUpError:
                reached = self.size - sum(each.remaining for each in self._unfinished())
                least = MIB if self._is_trickling else 1
                if not self._version or reached - furthest < least:
                    raise
                furthest = reached

        if self.warning:
            self.warning = f"{quoted(urls.redact(self._url))}: {self.warning}"

    def progress(self) -> int:
        """The bytes that have been written or checked so far. Any thread may call this."""
        return (self._received or os.fstat(self._fd).st_size) + self._check.bytes_read

    def _is_provided(self, opened: Download | Source) -> bool:
        """Whether the file has come from elsewhere. It is asked at each start from byte 0."""
        return False

    def _attempt(self) -> None:
        try:
            if not self._version:
                self._start()
            if unfinished := self._unfinished():
                self._call.parts.in_parallel(self._resume, unfinished)
            if self._digests and self._pieces:
                ends = [(piece.offset, piece.hashers) for piece in self._pieces]
                self.evidence = self._check.run(self._digests, ends)
                self.warning = self._check.warning or self.warning
                self.digest = self._check.digest
        except StorageError as error:
            self._is_trickling = isinstance(error, TooSlowError)
            if isinstance(error, NoSpansError):
                self._version, self._may_split = "", False
            # An error after the last byte is about the file as a whole.
            if error.reason == Reason.REASON_SOURCE_CHANGED or not self._unfinished():
                self._version = ""
            raise

    def _unfinished(self) -> list[_Piece]:
        return [piece for piece in self._pieces or () if piece.remaining]

    def _start(self) -> None:
        if self._pieces is not None:
            make_empty(self._fd)
        self._pieces = []
        with self._store.read(self._url) as opened:
            if self._is_provided(opened):
                return
            self.size, self.info = opened.size or 0, opened.info
            if isinstance(opened, Source):
                if self._vet and self.size > MIB:
                    self._vet(b"".join(opened.scan(0, MIB)))
                opened.copy_to(self._fd)
                return
            self._call.capacity.cores.unpin_for_large_file(opened.size)
            self._version = opened.version if opened.size else ""
            self._pieces = self._split(opened.size)
            self._digests, self.warning = opened.digests, opened.warning
            self.evidence = opened.checked_against or NO_EVIDENCE
            for piece in self._pieces:
                piece.hashers = hashers_for(opened.digests, is_one_piece=len(self._pieces) == 1)
            self._fill(self._pieces[0], opened)
            if opened.size is None:
                self.size, self.warning = self._pieces[0].offset, opened.warning

    def _split(self, size: int | None) -> list[_Piece]:
        step = self._call.parts.part_size
        if size is None or size <= step or not (self._may_split and self._version):
            return [_Piece(0, size)]
        starts = range(_FIRST_PIECE, size, step)
        return [_Piece(0, _FIRST_PIECE), *(_Piece(at, min(at + step, size)) for at in starts)]

    def _resume(self, piece: _Piece) -> None:
        assert piece.end is not None
        with self._store.read(self._url, Span(piece.offset, piece.end, self._version)) as opened:
            assert isinstance(opened, Download)
            self._fill(piece, opened)

    def _fill(self, piece: _Piece, download: Download) -> None:
        # The last piece is read to the stream's end, which shows a source that has grown.
        is_last = piece.end is None or piece.end == self.size

        def take(chunk: bytes | memoryview) -> None:
            if piece.end is not None and piece.offset + len(chunk) > piece.end:
                if is_last:
                    raise StorageError(
                        Reason.REASON_SOURCE_CHANGED,
                        "the server sent more bytes than it announced. Let its writer finish.",
                    )
                chunk = chunk[: piece.end - piece.offset]
            with self._writing:
                write_at(self._fd, chunk, piece.offset)
                self._received += len(chunk)
            for hasher in piece.hashers.values():
                hasher.update(chunk)
            piece.offset += len(chunk)
            self._call.meter.moved(len(chunk))
            if self._vet and piece.offset - len(chunk) < MIB <= piece.offset:
                self._vet(os.pread(self._fd, MIB, 0))

        for chunk in download.chunks:
            take(chunk)
            if piece.offset == piece.end and not is_last:
                return
            download.divert(take)
        self._call.cancel.check()  # Cancelling ends a stream of unknown length as if it were whole.
        if piece.remaining:
            raise StorageError(
                Reason.REASON_UNAVAILABLE,
                f"the download ended at byte {piece.offset} of {self.size}. Check the server.",
            )


class CachedDownloader(Downloader):
    """A Downloader that asks the cache, and sets `item.cache`. A bound file is left empty.

    The only way to a hit is a read that the store has just begun to answer. That proves the version
    and the permission together, which a HEAD would not for an object under a KMS key. A file that
    the cache knows is asked for one byte of that version. A URL with a query may work only once or
    for a short time, so it gets the usual request, which stays open until the cache has given all.
    """

    def __init__(
        self,
        store: Store,
        item: Item,
        fd: int,
        call: Call,
        cache: TaskCache,
        vet: Vet | None = None,
    ) -> None:
        super().__init__(store, item.url, fd, call, vet)
        self._item = item
        self._cache = cache
        self._source: SourceVersion | None = None
        self._found: EntryRecord | Fill | None = None
        self._claim = ExitStack()

    def run(self) -> None:
        with self._claim:
            if not self._look_up(self._probe()):
                super().run()
            if isinstance(self._found, EntryRecord):
                self.evidence, self.warning = self._found.evidence, self._found.warning
                self.digest = self._found.digest or f"crc64nvme:{self._found.crc:016x}"
            elif self._found and self._source:
                if self._vet:
                    self._vet(os.pread(self._fd, MIB, 0))
                self._cache.put(
                    self._source, self._item, self._fd, self.evidence, self.warning, self.digest
                )

    def _is_provided(self, opened: Download | Source) -> bool:
        return self._look_up(self._version_of(opened))

    def _probe(self) -> SourceVersion | None:
        """The version that the cache last saw, if the store still gives it."""
        if "?" in self._url or not (etag := self._cache.last_etag(self._url)):
            return None
        try:
            with self._store.read(self._url, Span(0, 1, etag)) as opened:
                assert isinstance(opened, Download)
                list(islice(opened.chunks, 2))  # A response that is read out keeps its connection.
                return self._version_of(opened)
        except StorageError:
            return None  # The usual request finds the new version, retries, or says what is wrong.

    def _look_up(self, source: SourceVersion | None) -> bool:
        """Whether the cache has given this version. A download may meet several in turn."""
        if source != self._source:
            self._claim.close()
            self._source = source
            self._found = self._cache.get(source, self._item, self._fd) if source else None
            if isinstance(self._found, Fill):
                self._claim.enter_context(self._cache.downloading(self._found, self.progress))
        if not (source and isinstance(self._found, EntryRecord)):
            return False
        self.size, self.info = source.size, source.info
        return True

    def _version_of(self, opened: Download | Source) -> SourceVersion | None:
        device = opened.status.st_dev if isinstance(opened, Source) else None
        if not self._cache.takes(opened.size or 0, device):
            return None
        if not (content := self._store.content_id(opened)):
            return None
        # A local file has no spans to ask for.
        info = replace(opened.info, version="") if isinstance(opened, Source) else opened.info
        return source_version(self._cache.partition_name, self._url, content, info)
