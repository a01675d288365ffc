"""The three requests that the verifier makes, and the buckets that it may make them to."""

import enum
import math
import re
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tesferry import teams
from tesferry.errors import InvalidError, StorageError, quoted
from tesferry.files.digests import Digester
from tesferry.storage import aws, routes
from tesferry.v1.config_pb2 import Config
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.receipt_pb2 import Digest
from tesferry_verifier import metrics
from tesferry_verifier.clients import SharedClient
from tesferry_verifier.scheduling import Pacer

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# boto3 also takes an ARN for a bucket, and an ARN can name another host.
_BUCKET_NAME = re.compile(r"[\w.-]{1,255}", re.ASCII)
_CHUNK_BYTES = 256 * 1024


class Setback(enum.StrEnum):
    """Why a request gave no result. Every one of them is retried."""

    ABSENT = "absent"
    DENIED = "denied"
    CHANGED = "changed"
    THROTTLED = "throttled"
    SERVER_ERROR = "server_error"
    REJECTED = "rejected"
    UNREACHABLE = "unreachable"
    MISCONFIGURED = "misconfigured"


_SETBACKS = {
    403: Setback.DENIED,
    404: Setback.ABSENT,
    412: Setback.CHANGED,
    429: Setback.THROTTLED,
    503: Setback.THROTTLED,
}


class RequestError(Exception):
    """Its text leaves out the store's own message, which can echo credentials."""

    def __init__(self, setback: Setback, text: str) -> None:
        super().__init__(text)
        self.setback = setback


class Stored(NamedTuple):
    """An object as S3 describes it. `crc64nvme` is of the whole object, or else empty."""

    size: int
    etag: str
    crc64nvme: str = ""


@dataclass(frozen=True, eq=False)
class Bucket:
    """One call's view of a bucket. Each method is one request, and may raise RequestError."""

    endpoint: str
    name: str
    client: SharedClient
    pacer: Pacer
    cancelled: threading.Event

    def head(self, key: str, *, checksum: bool) -> Stored:
        with self._request("HeadObject") as s3:
            if checksum:
                head = s3.head_object(Bucket=self.name, Key=key, ChecksumMode="ENABLED")
            else:
                head = s3.head_object(Bucket=self.name, Key=key)
            if "ContentLength" not in head:
                raise RequestError(Setback.REJECTED, "HeadObject gave no size")
        crc = head.get("ChecksumCRC64NVME", "")
        of_parts = head.get("ChecksumType") == "COMPOSITE" or "-" in crc
        return Stored(head["ContentLength"], _etag(head.get("ETag")), "" if of_parts else crc)

    def list(self, prefix: str, after: str) -> tuple[dict[str, Stored], bool]:
        """One page of objects by key, and whether more follow."""
        with self._request("ListObjectsV2") as s3:
            page = s3.list_objects_v2(Bucket=self.name, Prefix=prefix, StartAfter=after)
        objects = {
            item["Key"]: Stored(item.get("Size", -1), _etag(item.get("ETag")))
            for item in page.get("Contents", ())
        }
        return objects, page.get("IsTruncated", False)

    def digest(self, key: str, stored: Stored, *, deadline: float) -> Digest:
        """The digest of all of the very object that `stored` describes."""
        with self._request("GetObject", deadline) as s3:
            if stored.etag:
                response = s3.get_object(Bucket=self.name, Key=key, IfMatch=f'"{stored.etag}"')
            else:
                response = s3.get_object(Bucket=self.name, Key=key)
            with closing(response["Body"]) as body:
                if _etag(response.get("ETag", stored.etag)) != stored.etag:
                    raise RequestError(Setback.CHANGED, "GetObject gave another object")
                digester = Digester(stored.size)
                for chunk in body.iter_chunks(_CHUNK_BYTES):
                    digester.update(chunk)
                    metrics.READ_BACK_BYTES.inc(len(chunk))
            digest = digester.digest()
            if digest.size_bytes != stored.size:
                raise RequestError(Setback.UNREACHABLE, "GetObject gave another size")
        return digest

    @contextmanager
    def _request(self, operation: str, deadline: float = math.inf) -> Iterator["S3Client"]:
        from tesferry_verifier import slow_responses  # It imports botocore, which is slow.

        outcome = "ok"
        try:
            with _translated(operation), slow_responses.limited(self.cancelled, deadline):
                s3 = self.client.get()
                self.pacer.wait(self.cancelled)
                yield s3
        except RequestError as error:
            outcome = "cancelled" if self.cancelled.is_set() else error.setback
            raise
        except CancelledError:
            outcome = "cancelled"
            raise
        finally:
            metrics.S3_REQUESTS.labels(operation, outcome).inc()


class Buckets:
    """One team's buckets in the verifier's own config. No receipt can send it anywhere else."""

    def __init__(self, config: Config, pacer: Pacer, recheck_seconds: float) -> None:
        self._config = config
        self._pacer = pacer
        self._clients = {
            entry.SerializeToString(): SharedClient(entry, recheck_seconds, teams.guest(config))
            for entry in config.generic_s3
        }

    def open(self, endpoint: str, name: str, cancelled: threading.Event) -> Bucket:
        entry = routes.s3_entry(self._config, name)
        if why := routes.team_refusal(self._config, name, writes=True):
            raise InvalidError(Reason.REASON_NOT_ALLOWED, why)
        if entry is None or entry.endpoint != endpoint or not _BUCKET_NAME.fullmatch(name):
            raise InvalidError(
                Reason.REASON_NOT_ALLOWED,
                f"the verifier's config does not have the bucket {quoted(name)} at the receipt's "
                "endpoint. Give it a GenericS3 entry with the planner's Endpoint and Bucket.",
            )
        client = self._clients[entry.SerializeToString()]
        return Bucket(endpoint, name, client, self._pacer, cancelled)

    def close(self) -> None:
        for client in self._clients.values():
            client.close()


def _etag(header: str | None) -> str:
    return (header or "").strip('"')


def _hidden_cause(status: int, response: Mapping[str, Any]) -> str:
    """The cause of a refusal that no permission would cure, or ""."""
    date = response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("date", "")
    if status == 407:
        return "a proxy wants a login, in HTTP_PROXY and HTTPS_PROXY"
    if response.get("Error", {}).get("Code") == "InvalidObjectState":
        return "the object is archived, and must be restored to be read"
    if status == 403 and aws.is_clock_skewed(date):
        return "the verifier's clock differs too much from the store's, and must be set right"
    return ""


@contextmanager
def _translated(operation: str) -> Iterator[None]:
    # Slow to import, and a task without mounted outputs never needs them.
    from botocore import exceptions, parsers
    from urllib3.exceptions import HTTPError

    try:
        yield
    except StorageError as error:
        raise RequestError(Setback.MISCONFIGURED, str(error).rstrip(".")) from None
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if cause := _hidden_cause(status, error.response):
            raise RequestError(
                Setback.REJECTED, f"{operation} answered {status}: {cause}"
            ) from None
        setback = _SETBACKS.get(status, Setback.SERVER_ERROR if status >= 500 else Setback.REJECTED)
        raise RequestError(setback, f"{operation} answered {status}") from None
    except (
        exceptions.BotoCoreError,
        parsers.ResponseParserError,
        HTTPError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        broken = (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            parsers.ResponseParserError,
            HTTPError,
            RuntimeError,  # botocore's, for keys that are still expired after a refresh.
        )
        setback = Setback.UNREACHABLE if isinstance(error, broken) else Setback.MISCONFIGURED
        raise RequestError(setback, f"{operation} failed with {type(error).__name__}") from None
