"""What the client makes of a stream that ends early, or breaks when nothing is left to say."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from tesferry import Client, ServiceError
from tesferry.v1 import verifier_pb2_grpc
from tesferry.v1.verifier_pb2 import VerifyRequest, VerifyResponse


@contextmanager
def client_of(verify):
    servicer = verifier_pb2_grpc.VerifierServicer()
    servicer.Verify = verify
    server = grpc.server(ThreadPoolExecutor(1))
    verifier_pb2_grpc.add_VerifierServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with Client(verifier=f"127.0.0.1:{port}", patience=0) as client:
            yield client
    finally:
        server.stop(0).wait()


def test_a_break_after_the_last_response_loses_nothing():
    def verify(requests, context):
        yield VerifyResponse(task_verdict={"complete": True})
        context.abort(grpc.StatusCode.UNAVAILABLE, "gone")

    with client_of(verify) as client:
        assert client.verify(VerifyRequest()).complete


def test_an_end_before_the_last_response_is_no_success():
    def verify(requests, context):
        yield VerifyResponse()

    with client_of(verify) as client, pytest.raises(ServiceError, match="before its last response"):
        client.verify(VerifyRequest())
