"""One boto3 client for each GenericS3 entry, shared by all calls."""

import threading
from typing import TYPE_CHECKING, Any

from tesferry.storage import aws
from tesferry.storage.credentials import Keys, KeySource
from tesferry.v1.config_pb2 import GenericS3
from tesferry_verifier.scheduling import Pool

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

SILENCE_SECONDS = 10


class SharedClient:
    """Made on first use, and again when the keys or the AWS files change."""

    def __init__(self, entry: GenericS3, recheck_seconds: float, guest: str = "") -> None:
        self._entry = entry
        self._source = KeySource(entry, recheck_seconds, guest)
        self._lock = threading.Lock()
        self._client: S3Client | None = None
        self._made_for: tuple[Keys | None, object] | None = None

    def get(self) -> "S3Client":
        from tesferry_verifier import slow_responses  # It imports botocore, which is slow.

        with self._lock:
            keys = self._source.current()
            if self._client is None or self._made_for != (keys, self._source.stamps):
                self.close()
                self._client = aws.s3_client(
                    self._entry, keys, timeout=SILENCE_SECONDS, connections=Pool.SIZE
                )
                slow_responses.install(self._client)
                self._client.meta.events.register("before-call.s3.HeadBucket", _do_not_redirect)
                self._made_for = keys, self._source.stamps
            return self._client

    def close(self) -> None:
        """Close the idle connections. Requests in flight finish."""
        if self._client:
            self._client.close()
            self._client = None


def _do_not_redirect(context: dict[str, Any], **_: object) -> None:
    """botocore follows a redirect with HeadBucket, and recurses if that is redirected too."""
    context.get("s3_redirect", {})["redirected"] = True
