"""What boto3 would use for a bucket: its address, signing scope, CA bundle and credentials."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from tesferry import aws
from tesferry.errors import StorageError
from tesferry.v1.config_pb2 import GenericS3
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.stores.s3.signature import Keys
from tesferry_transfer.stores.web import Origin

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class Address(NamedTuple):
    """`path` is "" or ends without a slash: the bucket's, under path-style addressing."""

    origin: Origin
    path: str
    region: str
    service: str


class Addresses:
    """Asks boto3 where it would send a bucket's requests, without letting it send one."""

    def __init__(self) -> None:
        self._clients: dict[tuple[str, str], S3Client] = {}
        self._lock = threading.Lock()

    def of(self, entry: GenericS3, bucket: str, region: str = "") -> Address:
        import botocore.session

        entry = GenericS3(endpoint=entry.endpoint, region=region or entry.region)
        with self._lock, _translated():
            if (client := self._clients.get((entry.endpoint, entry.region))) is None:
                # Stand-in keys keep this client, which signs nothing, off the credential chain.
                entry.key = entry.secret = "unused"
                client = aws.s3_client(aws.session_for(entry), entry, timeout=1)
                client.meta.events.register("before-call.s3.HeadBucket", _intercept)
                self._clients[entry.endpoint, entry.region] = client
            request: Any = client.head_bucket(Bucket=bucket)
            ca_file = botocore.session.get_session().get_config_variable("ca_bundle")
        url, signing = urlsplit(request["url"]), request["context"]["signing"]
        authority = url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")
        return Address(
            Origin(url.scheme, authority, ca_file or os.environ.get("REQUESTS_CA_BUNDLE")),
            url.path.rstrip("/"),
            signing["region"],
            signing["signing_name"],
        )


def _intercept(params: dict[str, Any], **_: object) -> Any:
    from botocore.awsrequest import AWSResponse

    return AWSResponse(params["url"], 200, {}, None), params  # type: ignore[arg-type]


class Credentials:
    """boto3's credential chain, read when a call first needs it and again after a refusal."""

    def __init__(self, entry: GenericS3) -> None:
        self._entry = entry
        self._lock = threading.Lock()
        self._source = self._find()

    def current(self) -> Keys:
        """Temporary credentials are refreshed by botocore before they expire."""
        with _translated():
            keys: Keys = self._source.get_frozen_credentials()
        return keys

    def replace(self, refused: Keys) -> bool:
        """Read the chain again, and say whether it now gives other keys."""
        with self._lock:
            if self.current() == refused:
                self._source = self._find()
            return self.current() != refused

    def _find(self) -> Any:
        with _translated():
            source = aws.session_for(self._entry).get_credentials()
        if source is None:
            raise StorageError(
                Reason.REASON_ACCESS_DENIED,
                "there are no S3 credentials. Set Key and Secret in a GenericS3 entry for this "
                "bucket, or give them to boto3, for example in AWS_SHARED_CREDENTIALS_FILE.",
            )
        return source


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        from botocore import exceptions

        if not isinstance(error, exceptions.BotoCoreError | exceptions.ClientError | ValueError):
            raise
        passing = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
        raise StorageError(
            Reason.REASON_UNAVAILABLE if passing else Reason.REASON_INVALID_CONFIG,
            f"boto3 cannot set up this bucket: {' '.join(str(error).split())[:300]}. Check the "
            "bucket's name, its GenericS3 entry and the AWS config files.",
        ) from None
