import subprocess
import sys
from pathlib import Path

import pytest

from tesferry import InvalidError, limits
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.verifier_pb2 import Evidence, VerifyRequest
from tesferry_verifier.service import VerifierService
from tests.support.proxy import fault_proxy
from tests.support.services import client_of, config_of
from tests.verifier.receipts import acknowledged, exported, proof_of

ROOT = Path(__file__).parents[2]
FIRST, SECOND, THIRD = map(acknowledged, range(3))


@pytest.fixture
def client():
    with client_of(VerifierService(config_of({}))) as client:
        yield client


def test_acknowledged_uploads_need_no_s3_config(client):
    responses = []
    verification = client.verify(proof_of(SECOND, FIRST), watch=responses.append)
    assert verification.complete
    assert [output.path for output in verification.outputs] == ["/out/0", "/out/1"]
    assert {each.evidence for each in responses[0].verdicts} == {Evidence.EVIDENCE_ACKNOWLEDGED}
    assert responses[-1].task_verdict.verified_count == 2


def test_acknowledged_uploads_do_not_import_boto3():
    program = """
import sys
from tesferry_verifier.service import VerifierService
from tests.support.services import client_of, config_of
from tests.verifier.receipts import acknowledged, proof_of
with client_of(VerifierService(config_of({"GenericS3": [{"Bucket": "lab"}]}))) as client:
    assert client.verify(proof_of(acknowledged())).complete
assert "botocore" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_a_task_without_outputs_is_complete(client):
    assert client.verify(proof_of()).complete


def test_a_receipt_sent_twice_counts_once(client):
    verification = client.verify(proof_of(FIRST, SECOND, FIRST, receipt_count=2))
    assert verification.complete
    assert len(verification.outputs) == 2


@pytest.mark.parametrize(
    ("proof", "cause"),
    [
        (VerifyRequest(), "summary of the publication did not come"),
        (VerifyRequest(receipts=[FIRST]), "summary of the publication did not come"),
        (proof_of(FIRST, SECOND, receipt_count=3), "1 of 3 receipts did not come"),
        (proof_of(FIRST, THIRD), "1 of 2 receipts did not come"),
        (proof_of(receipt_count=2**32 - 1), "receipts did not come"),
        (proof_of(FIRST, SECOND, receipt_count=1), "past the summary's count"),
        (proof_of(FIRST, acknowledged(1, publication_id="earlier")), "another publication"),
        (proof_of(FIRST, acknowledged(path="/twin"), receipt_count=1), "same sequence"),
        (proof_of(FIRST, failure_count=1), "failed to publish"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_less_than_one_whole_publication_is_incomplete(client, proof, cause):
    verification = client.verify(proof)
    assert not verification.complete
    [failure] = verification.failures
    assert failure.reason == Reason.REASON_INCOMPLETE
    assert cause in failure.message
    assert len(verification.outputs) == len(proof.receipts)


@pytest.mark.parametrize("version", [0, 2])
def test_another_receipt_version_is_refused(client, version):
    with pytest.raises(InvalidError, match="publish the outputs again") as refusal:
        client.verify(proof_of(acknowledged(version=version)))
    assert refusal.value.reason == Reason.REASON_UNSUPPORTED_VERSION


def test_an_oversized_receipt_is_refused(client):
    with pytest.raises(InvalidError, match="larger than 64 KiB"):
        client.verify(proof_of(acknowledged(url="x" * 70_000)))


def test_too_many_receipts_are_refused(client, monkeypatch):
    monkeypatch.setattr(limits, "FILES_PER_CALL", 2)
    with pytest.raises(InvalidError, match="more than 2 receipts"):
        client.verify(proof_of(FIRST, SECOND, THIRD))


def test_responses_stay_small_however_much_they_report(client):
    receipts = [acknowledged(number, url="s3://lab/" + "k" * 8000) for number in range(1500)]
    sizes = []
    verification = client.verify(
        proof_of(*receipts), watch=lambda response: sizes.append(response.ByteSize())
    )
    assert len(verification.check().outputs) == 1500
    assert max(sizes) <= limits.MIB


@pytest.mark.parametrize(
    ("entry", "bucket"),
    [
        ({"Bucket": "other"}, "lab"),
        ({"Bucket": "lab", "Disabled": True}, "lab"),
        ({"Bucket": "lab", "Endpoint": "http://127.0.0.1:1"}, "lab"),
        ({}, "lab/../other"),
    ],
)
def test_only_configured_buckets_are_contacted(moto, entry, bucket):
    with fault_proxy(moto.endpoint) as proxy:
        config = config_of({"GenericS3": [moto.entry(Endpoint=proxy.endpoint) | entry]})
        with client_of(VerifierService(config)) as client:
            receipt = exported(proxy.endpoint, bucket, "o", b"NEW", timeout=0)
            verification = client.verify(proof_of(receipt, SECOND))
    assert not verification.complete
    assert verification.failures[0].reason == Reason.REASON_NOT_ALLOWED
    assert [output.path for output in verification.outputs] == ["/out/1"]
    assert proxy.requests == []


@pytest.mark.parametrize("field", ["key", "digest"])
def test_a_receipt_that_does_not_say_what_to_look_for_fails(client, field):
    receipt = exported("", "lab", "o", b"")
    receipt.export.ClearField(field)
    verification = client.verify(proof_of(receipt))
    assert not verification.complete
    assert verification.failures[0].reason == Reason.REASON_INVALID_REQUEST


def test_a_version_1_proof_still_verifies(moto, monkeypatch):
    proof = VerifyRequest.FromString((ROOT / "tests/golden/receipt-v1.binpb").read_bytes())
    moto.new_bucket("golden-receipts").put("results/report.txt", b"42 variants\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.endpoint)
    config = config_of({"GenericS3": [moto.entry(Endpoint="", Bucket="golden-receipts")]})
    with client_of(VerifierService(config)) as client:
        verification = client.verify(proof)
    assert verification.complete
    assert [(each.path, each.url, each.size_bytes) for each in verification.outputs] == [
        ("/outputs/report.txt", "s3://golden-receipts/results/report.txt", 12),
        ("/outputs/run.log", "s3://golden-receipts/logs/run.log", 5),
    ]


UNKNOWN_MESSAGE = b"\xfa\x07\x03\x0a\x01k"  # Field 127, which holds a message with one text.


@pytest.mark.parametrize("kind", ["another export", "a field of the export", "a level"])
def test_a_receipt_of_an_unknown_kind_is_never_verified(client, kind):
    receipt = acknowledged(1)
    if kind == "another export":
        receipt.MergeFromString(UNKNOWN_MESSAGE)
    else:
        receipt = exported("", "lab", "key", b"", sequence=1)
        if kind == "a level":
            receipt.export.verify = 99
        else:
            receipt.export.MergeFromString(UNKNOWN_MESSAGE)

    verification = client.verify(proof_of(FIRST, receipt))

    assert not verification.complete
    assert [output.path for output in verification.outputs] == ["/out/0"]
    assert verification.failures[0].reason == Reason.REASON_UNSUPPORTED_VERSION
