import pytest

from tests.support.proxy import fault_proxy


@pytest.fixture
def relay(bucket):
    """A fault proxy in front of the bucket's server, and a config that goes through it."""
    with fault_proxy(bucket.server.endpoint) as proxy:
        proxy.config = {
            "GenericS3": [bucket.entry(Endpoint=proxy.endpoint)],
            "Transfer": {"PartSizeMiB": 5},
        }
        yield proxy


@pytest.fixture
def open_uploads(bucket):
    """A function that lists the bucket's unfinished multipart uploads."""
    return lambda: bucket.server.client.list_multipart_uploads(Bucket=bucket.name).get(
        "Uploads", []
    )
