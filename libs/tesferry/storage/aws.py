"""boto3, set up from a GenericS3 entry. What the entry leaves out, boto3 finds as usual."""

from typing import TYPE_CHECKING

from tesferry.config import with_keys
from tesferry.v1.config_pb2 import GenericS3

if TYPE_CHECKING:
    from boto3 import Session
    from mypy_boto3_s3 import S3Client


def endpoint_url(entry: GenericS3) -> str:
    """The entry's endpoint with its scheme, or "" if it has none."""
    bare = entry.endpoint and "://" not in entry.endpoint
    return f"https://{entry.endpoint}" if bare else entry.endpoint


def session_for(entry: GenericS3) -> "Session":
    """A new session, which reads the environment and the AWS files afresh."""
    import boto3  # Slow to import, and a task without S3 never needs it.

    entry = with_keys(entry)
    return boto3.Session(
        aws_access_key_id=entry.key or None,
        aws_secret_access_key=entry.secret or None,
        region_name=entry.region or None,
    )


def s3_client(
    session: "Session", entry: GenericS3, *, timeout: float, connections: int = 10
) -> "S3Client":
    """A client that makes each request once: its caller decides when to ask again."""
    from botocore.config import Config

    return session.client(
        "s3",
        endpoint_url=endpoint_url(entry) or None,
        config=Config(
            connect_timeout=timeout,
            read_timeout=timeout,
            max_pool_connections=connections,
            retries={"total_max_attempts": 1},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )
