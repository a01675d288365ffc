"""One boto3 client for each GenericS3 entry, shared by all calls."""

import os
import threading
import time
from typing import TYPE_CHECKING

import structlog

from tesferry.config import KEYS_FILE_VARIABLE
from tesferry.storage import aws
from tesferry.v1.config_pb2 import GenericS3
from tesferry_verifier.scheduling import Pool

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = structlog.get_logger()

SILENCE_SECONDS = 10


class SharedClient:
    """Made on first use, and again when a file of keys changes, which boto3 reads only once."""

    def __init__(self, entry: GenericS3, recheck_seconds: float) -> None:
        self._entry = entry
        self._recheck_seconds = recheck_seconds
        self._lock = threading.Lock()
        self._client: S3Client | None = None
        self._has_credentials = False
        self._files: dict[str, tuple[int, ...]] = {}
        self._checked_at = 0.0

    def get(self) -> "S3Client":
        with self._lock:
            if self._client is None or self._is_outdated():
                self.close()
                self._client = self._connect()
            return self._client

    def close(self) -> None:
        """Close the idle connections. Requests in flight finish."""
        if self._client:
            self._client.close()
            self._client = None

    def _is_outdated(self) -> bool:
        if self._entry.key or time.monotonic() < self._checked_at + self._recheck_seconds:
            return False
        self._checked_at = time.monotonic()
        if any(_stamp(path) != stamp for path, stamp in self._files.items()):
            log.info("reading changed AWS credentials")
            return True
        return not self._has_credentials

    def _connect(self) -> "S3Client":
        from tesferry_verifier import slow_responses  # It imports botocore, which is slow.

        session = aws.session_for(self._entry)
        core = session._session  # boto3 has no public way to its botocore session.
        # No time from S3 is ever evidence, and parsing them is most of a listing's cost.
        core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        paths = [core.get_config_variable(name) for name in ("credentials_file", "config_file")]
        paths.append(os.environ.get(KEYS_FILE_VARIABLE, ""))
        self._files = {path: _stamp(path) for path in map(os.path.expanduser, paths)}
        self._has_credentials = session.get_credentials() is not None
        self._checked_at = time.monotonic()
        client = aws.s3_client(session, self._entry, timeout=SILENCE_SECONDS, connections=Pool.SIZE)
        slow_responses.install(client)
        return client


def _stamp(path: str) -> tuple[int, ...]:
    """Differs whenever the file has been written or replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns
