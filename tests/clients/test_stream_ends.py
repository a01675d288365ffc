"""What the client makes of a stream that ends early, or breaks when nothing is left to say."""

import pytest

from tesferry import ServiceError
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.verifier_pb2 import VerifyRequest, VerifyResponse
from tesferry_verifier.service import VerifierService
from tests.support.services import client_of, config_of


def answering(verify):
    service = VerifierService(config_of({}))
    service.Verify = verify
    return client_of(service)


def test_a_break_after_the_last_response_loses_nothing():
    def verify(requests, context):
        yield VerifyResponse(task_verdict={"complete": True})
        raise ServiceError(Reason.REASON_UNAVAILABLE, "gone")

    with answering(verify) as client:
        assert client.verify(VerifyRequest()).complete


def test_an_end_before_the_last_response_is_no_success():
    def verify(requests, context):
        yield VerifyResponse()

    with answering(verify) as client, pytest.raises(ServiceError, match="before its last response"):
        client.verify(VerifyRequest())
