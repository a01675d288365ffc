"""What boto3 would use for a bucket: its address, signing scope, CA bundle and credentials.

Loading botocore and building its client take longer than moving a thousand small files, so each is
done only when it has something to add to a GenericS3 entry.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlsplit

from tesferry.config import with_keys
from tesferry.errors import StorageError
from tesferry.storage import aws
from tesferry.v1.config_pb2 import GenericS3
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.stores.s3.signature import Keys
from tesferry_transfer.stores.web import Origin

if TYPE_CHECKING:
    from botocore.credentials import Credentials
    from botocore.session import Session
    from mypy_boto3_s3 import S3Client


class Address(NamedTuple):
    """`path` is "" or ends without a slash: the bucket's, under path-style addressing."""

    origin: Origin
    path: str
    region: str
    service: str


class Settings:
    """One call's view of an entry. The environment and the AWS files are read afresh for it."""

    def __init__(self, entry: GenericS3, clients: "Clients") -> None:
        self._entry = entry
        self._clients = clients
        self._lock = threading.Lock()
        self._keys = self._find_keys()

    def address(self, bucket: str, region: str = "") -> Address:
        with _translated():
            endpoint = aws.endpoint_url(self._entry) or self._configured_endpoint()
            region = region or self._entry.region or self._setting("region", "AWS_DEFAULT_REGION")
            ca_file = self._setting("ca_bundle", "AWS_CA_BUNDLE")
            if endpoint and "s3-accelerate" not in endpoint and "s3" not in self._profile:
                url, service = f"{endpoint.rstrip('/')}/{quote(bucket)}", "s3"
            else:
                url, region, service = self._clients.resolve(endpoint, region, bucket)
            parts = urlsplit(url)
        authority = parts.netloc.removesuffix(":443" if parts.scheme == "https" else ":80")
        origin = Origin(parts.scheme, authority, ca_file or os.environ.get("REQUESTS_CA_BUNDLE"))
        return Address(origin, parts.path.rstrip("/"), region or "us-east-1", service)

    def keys(self) -> Keys:
        """Temporary credentials are refreshed by botocore before they expire."""
        if isinstance(source := self._keys, Keys):
            return source
        with _translated():
            frozen = source.get_frozen_credentials()
        return Keys(frozen.access_key or "", frozen.secret_key or "", frozen.token)

    def replace_keys(self, refused: Keys) -> bool:
        """Look for keys again, and say whether there are others now."""
        with self._lock:
            if self.keys() == refused:
                vars(self).pop("_session", None)
                self._keys = self._find_keys()
            return self.keys() != refused

    @cached_property
    def _session(self) -> "Session":
        import botocore.session

        return botocore.session.get_session()

    @cached_property
    def _profile(self) -> dict[str, Any]:
        names = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
        files = (os.environ.get(variable, f"~/.aws/{name}") for variable, name in names.items())
        if any(os.path.exists(os.path.expanduser(os.path.expandvars(file))) for file in files):
            return self._session.get_scoped_config()
        return {}

    def _setting(self, name: str, variable: str) -> str:
        return os.environ.get(variable) or self._profile.get(name, "")

    def _configured_endpoint(self) -> str:
        from botocore.configprovider import ConfiguredEndpointProvider

        if self._session.get_config_variable("ignore_configured_endpoint_urls"):
            return ""
        provider = ConfiguredEndpointProvider(self._session.full_config, self._profile, "s3")
        return provider.provide() or ""

    def _find_keys(self) -> "Keys | Credentials":
        if (entry := with_keys(self._entry)).key:
            return Keys(entry.key, entry.secret, None)
        with _translated():
            chain = self._session.get_credentials()
        if chain is None:
            raise StorageError(
                Reason.REASON_ACCESS_DENIED,
                "there are no S3 credentials. Set Key and Secret in a GenericS3 entry for this "
                "bucket, or give them to boto3, for example in AWS_SHARED_CREDENTIALS_FILE.",
            )
        return chain


class Clients:
    """Asks boto3 where it would send a bucket's requests, without letting it send one."""

    def __init__(self) -> None:
        self._client = lru_cache(16)(_mute_client)
        self._lock = threading.Lock()

    def resolve(self, endpoint: str, region: str, bucket: str) -> tuple[str, str, str]:
        """The bucket's URL, and the region and service to sign for."""
        with self._lock:
            request: Any = self._client(endpoint, region).head_bucket(Bucket=bucket)
        signing = request["context"]["signing"]
        return request["url"], signing["region"], signing["signing_name"]


def _mute_client(endpoint: str, region: str) -> "S3Client":
    from botocore.awsrequest import AWSResponse

    def intercept(params: dict[str, Any], **_: object) -> Any:
        return AWSResponse(params["url"], 200, {}, None), params  # type: ignore[arg-type]

    # Stand-in keys keep this client, which signs nothing, off the credential chain.
    entry = GenericS3(endpoint=endpoint, region=region, key="unused", secret="unused")
    client = aws.s3_client(aws.session_for(entry), entry, timeout=1)
    client.meta.events.register("before-call.s3.HeadBucket", intercept)
    return client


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
