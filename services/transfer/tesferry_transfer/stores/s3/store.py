"""One bucket as a store. Keys are literal, and a directory is the keys under `key/`."""

import hashlib
import math
import mimetypes
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote_plus
from xml.sax.saxutils import escape

import structlog

from tesferry.errors import StorageError
from tesferry.process.cancellation import CancelToken
from tesferry.storage import urls
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.transfer_pb2 import Route
from tesferry_transfer.filesystem.file_info import FileInfo
from tesferry_transfer.filesystem.source import CHUNK, Source
from tesferry_transfer.scheduling.part_pool import PartPool
from tesferry_transfer.scheduling.retries import Retrier
from tesferry_transfer.stores.base import Download, Entry, Page, Span, Store
from tesferry_transfer.stores.response import Response
from tesferry_transfer.stores.s3.bucket import Bucket, Payload, document, not_s3

log = structlog.get_logger()

_MOST_PARTS = 10_000
_COMPRESSED = {"gzip": "application/gzip", "bzip2": "application/x-bzip2", "xz": "application/x-xz"}
_guess_type = mimetypes.MimeTypes().guess_type


class S3Store(Store):
    route = Route.ROUTE_S3
    splits_downloads = True

    def __init__(
        self,
        bucket: Bucket,
        kms_key_id: str,
        cancel: CancelToken,
        retrier: Retrier,
        parts: PartPool,
    ) -> None:
        self._bucket = bucket
        self._cancel = cancel
        self._retrier = retrier
        self._parts = parts
        self._encryption = (
            {
                "x-amz-server-side-encryption": "aws:kms",
                "x-amz-server-side-encryption-aws-kms-key-id": kms_key_id,
            }
            if kms_key_id
            else {}
        )

    def list(self, url: str, cursor: str = "") -> Page:
        key = urls.s3_object(url).key
        prefix = key.removesuffix("/") + "/" if key else ""
        query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}
        if cursor:
            query["continuation-token"] = cursor
        with self._bucket.request("GET", "", query=query, cancel=self._cancel) as response:
            page = document(response, "ListBucketResult")
        keys = [item.text or "" for item in page.iterfind("{*}Contents/{*}Key")]
        if page.findtext("{*}EncodingType") == "url":
            keys = [unquote_plus(key) for key in keys]
        truncated = page.findtext("{*}IsTruncated")
        following = page.findtext("{*}NextContinuationToken", "") if truncated == "true" else ""
        if truncated != "false" and following in ("", cursor):
            raise StorageError(
                Reason.REASON_REJECTED,
                "the server cut a listing short and gave no token for the rest. Use a server "
                "that implements ListObjectsV2, or name the files one by one.",
            )
        if not (keys or cursor or following):
            raise StorageError(Reason.REASON_NOT_FOUND, "no key has this prefix. Check the URL.")
        entries = [_entry(key, prefix) for key in keys if key != prefix]
        return Page(entries, [following] if following else [])

    @contextmanager
    def read(self, url: str, span: Span | None = None) -> Iterator[Download]:
        headers = {}
        if span:
            headers = {"range": f"bytes={span.start}-{span.end - 1}", "if-match": span.version}
        key = _file_key(url)
        with self._bucket.request("GET", key, headers=headers, cancel=self._cancel) as response:
            version = _etag(response)
            if span and (
                version != span.version
                or not response.header("Content-Range").startswith(f"bytes {span.start}-")
            ):
                raise response.error(" with another version", Reason.REASON_SOURCE_CHANGED)
            yield Download(response.chunks(), response.length, version)

    def stat(self, url: str) -> FileInfo:
        with self._bucket.request("HEAD", _file_key(url), cancel=self._cancel) as response:
            return FileInfo(response.length, _etag(response), response.last_modified_ns())

    def write(self, url: str, source: Source) -> None:
        key = _file_key(url)
        headers = {"content-type": _content_type(key), **self._encryption}
        part_size = max(self._parts.part_size, math.ceil(source.size / _MOST_PARTS))
        if source.size > part_size:
            self._write_in_parts(key, source, headers, part_size)
        else:
            self._put(key, _payload(source, 0, source.size), headers=headers)

    def make_directory(self, url: str) -> None:
        if key := urls.s3_object(url).key:
            self._put(key.removesuffix("/") + "/", Payload.of(b""), headers=self._encryption)

    def _put(self, key: str, payload: Payload, **options: dict[str, str]) -> str:
        with self._bucket.request(
            "PUT", key, payload=payload, cancel=self._cancel, **options
        ) as response:
            response.body(CHUNK)
            return _etag(response)

    def _write_in_parts(self, key: str, source: Source, headers: dict[str, str], size: int) -> None:
        # Creating and aborting are not interruptible, or a cancelled call would leak the upload.
        with self._bucket.request(
            "POST", key, query={"uploads": ""}, headers=headers, cancel=None
        ) as response:
            started = document(response, "InitiateMultipartUploadResult")
            upload = {"uploadId": started.findtext("{*}UploadId", "")}
            if not upload["uploadId"]:
                raise not_s3(response)
        etags = dict.fromkeys(range(1, math.ceil(source.size / size) + 1), "")

        def send(number: int) -> None:
            start, end = (number - 1) * size, min(number * size, source.size)
            query = {**upload, "partNumber": str(number)}
            etags[number] = self._retrier.run(
                self.route,
                lambda: self._put(key, _payload(source, start, end), query=query),
            )

        try:
            self._parts.in_parallel(send, etags)
            self._complete(key, upload, etags)
        except BaseException:
            self._abort(key, upload)
            raise

    def _complete(self, key: str, upload: dict[str, str], etags: dict[int, str]) -> None:
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(etag)}</ETag></Part>"
            for number, etag in etags.items()
        )
        payload = Payload.of(f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode())

        def post() -> None:
            with self._bucket.request(
                "POST", key, query=upload, payload=payload, cancel=self._cancel
            ) as response:
                document(response, "CompleteMultipartUploadResult")

        try:
            self._retrier.run(self.route, post)
        except StorageError as error:
            if error.reason == Reason.REASON_NOT_FOUND:  # A try whose answer was lost ended it.
                raise StorageError(Reason.REASON_UNAVAILABLE, str(error)) from None
            raise

    def _abort(self, key: str, upload: dict[str, str]) -> None:
        def delete() -> None:
            with self._bucket.request("DELETE", key, query=upload, cancel=None):
                pass

        try:
            self._retrier.clean_up(self.route, delete)
        except StorageError as error:
            if error.reason != Reason.REASON_NOT_FOUND:
                log.warning("multipart upload not aborted", key=key, cause=str(error))


def _etag(response: Response) -> str:
    if etag := response.header("ETag"):
        return etag
    raise not_s3(response)


def _file_key(url: str) -> str:
    if urls.names_directory(url):
        raise StorageError(Reason.REASON_WRONG_KIND, "it names a directory. Name a file.")
    return urls.s3_object(url).key


def _entry(key: str, prefix: str) -> Entry:
    if not key.startswith(prefix):
        problem = "the server listed a key outside the prefix. Check how it encodes listings."
        return Entry(key, problem=StorageError(Reason.REASON_REJECTED, problem))
    return Entry(key[len(prefix) :].removesuffix("/"), is_directory=key.endswith("/"))


def _payload(source: Source, start: int, end: int) -> Payload:
    if end - start <= CHUNK:
        return Payload.of(b"".join(source.chunks(start, end)))
    digest = hashlib.sha256()
    for chunk in source.scan(start, end):
        digest.update(chunk)
    return Payload(source.chunks(start, end), end - start, digest.hexdigest())


def _content_type(key: str) -> str:
    """The type of the stored bytes: `a.txt.gz` is gzip, not text."""
    kind, encoding = _guess_type("file" + posixpath.splitext(key)[1])
    return (_COMPRESSED.get(encoding) if encoding else kind) or "application/octet-stream"
