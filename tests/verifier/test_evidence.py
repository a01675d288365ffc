import os

import pytest

from tesferry.limits import MIB
from tesferry.v1.failure_pb2 import Reason
from tests.support.processes import wait_until
from tests.support.proxy import answer, edit, reset, stall, truncate
from tests.verifier.receipts import digest_of
from tests.verifier.rig import metric

OPAQUE = answer(200, {"ETag": f'"{"5" * 32}-3"'}, b"NEW")


@pytest.mark.parametrize("content", [b"NEW", b""])
def test_an_etag_equal_to_the_md5_is_proof(rig, content):
    call = rig.start(rig.receipt(content=content))
    wait_until(lambda: "no such object (404)" in [each.files[0].seen for each in call.waits])
    rig.bucket.put("res/o", content)
    assert call.evidence() == ["etag"]
    assert rig.reads == rig.listings == []


@pytest.mark.parametrize("key", ["a b#c?d", "a%20b+c", "é/日本語"])
def test_keys_are_literal(rig, key):
    rig.bucket.put(key, b"NEW")
    assert rig.start(rig.receipt(key, verify="size")).evidence() == ["size"]
    assert rig.heads[0].path == f"/{rig.bucket.name}/{key}"


def test_a_full_object_checksum_is_proof(rig):
    rig.bucket.put("res/o", b"NEW", ChecksumAlgorithm="CRC64NVME")
    assert rig.start(rig.receipt()).evidence() == ["checksum"]
    assert len(rig.proxy.requests) == 1


def test_another_full_object_checksum_is_disproof_without_a_read(rig):
    rig.bucket.put("res/o", b"OLD", ChecksumAlgorithm="CRC64NVME")
    assert "other content" in rig.start(rig.receipt(timeout=0.3)).failure().message
    assert rig.reads == []


def test_a_checksum_of_parts_shows_nothing(rig):
    rig.bucket.put("res/o", b"NEW")
    composite = {"x-amz-checksum-crc64nvme": "AAAAAAAAAAA=", "x-amz-checksum-type": "COMPOSITE"}
    rig.proxy.rule = lambda request: edit(composite)
    assert rig.start(rig.receipt()).evidence() == ["etag"]


def test_a_multipart_object_is_read_back(rig):
    content = os.urandom(9 * MIB)
    s3, place = rig.bucket.server.client, {"Bucket": rig.bucket.name, "Key": "res/o"}
    place["UploadId"] = s3.create_multipart_upload(**place)["UploadId"]
    etag = s3.upload_part(**place, PartNumber=1, Body=content)["ETag"]
    parts = {"Parts": [{"PartNumber": 1, "ETag": etag}]}
    stored = s3.complete_multipart_upload(**place, MultipartUpload=parts)
    before = metric("read_back_bytes_total")
    assert rig.start(rig.receipt(content=content)).evidence() == ["read_back"]
    assert [read.headers["If-Match"] for read in rig.reads] == [stored["ETag"]]
    assert metric("read_back_bytes_total") - before == len(content)


def test_a_kms_etag_is_no_mismatch(rig):
    kms = {"ETag": f'"{"5" * 32}"', "x-amz-server-side-encryption": "aws:kms"}
    rig.proxy.rule = lambda request: answer(200, kms, b"NEW")
    assert rig.start(rig.receipt()).evidence() == ["read_back"]


def test_a_checksum_that_needs_kms_decrypt_is_done_without(rig):
    rig.bucket.put("res/o", b"NEW")
    rig.proxy.rule = lambda request: answer(403) if request.headers["x-amz-checksum-mode"] else None
    call = rig.start(rig.receipt(timeout=-1))
    assert call.evidence() == ["etag"]
    assert call.result().warnings == []


def test_an_object_that_cannot_be_decrypted_names_the_permission(rig):
    def kms(request):
        decrypts = request.method == "GET" or request.headers["x-amz-checksum-mode"]
        return answer(403) if decrypts else answer(200, {"ETag": '"opaque"'}, b"NEW")

    rig.proxy.rule = kms
    assert "kms:Decrypt" in rig.start(rig.receipt(timeout=0.3)).failure().message
    assert rig.start(rig.receipt(verify="size")).evidence() == ["size"]


def test_a_checksum_still_saves_the_read_after_a_403(rig):
    rig.proxy.rule = lambda request: answer(403)
    call = rig.start(rig.receipt())
    call.await_rounds(2)
    checksum = {"ETag": '"opaque"', "x-amz-checksum-crc64nvme": digest_of(b"NEW").crc64nvme}
    rig.proxy.rule = lambda request: answer(
        200, checksum if request.headers["x-amz-checksum-mode"] else {"ETag": '"opaque"'}, b"NEW"
    )
    assert call.evidence() == ["checksum"]


def test_an_older_object_of_the_same_size_is_read_once_and_waited_out(rig):
    rig.bucket.put("res/o", b"OLD")
    call = rig.start(rig.receipt())
    wait_until(lambda: len(rig.heads) >= 4)
    assert call.verdicts == []
    wait_until(lambda: any("other content" in each.files[0].seen for each in call.waits))
    rig.bucket.put("res/o", b"NEW")
    assert call.evidence() == ["etag"]
    assert len(rig.reads) == 1


def test_identical_bytes_verify_at_the_first_look(rig):
    rig.bucket.put("res/o", b"NEW")
    assert rig.start(rig.receipt(timeout=3600)).evidence() == ["etag"]
    assert len(rig.proxy.requests) == 1


@pytest.mark.parametrize("key_is_new", [True, False])
def test_another_writers_object_is_no_proof(rig, key_is_new):
    if not key_is_new:
        rig.bucket.put("res/o", b"OLD")
    call = rig.start(rig.receipt())
    wait_until(lambda: len(rig.heads) >= 2)
    rig.bucket.put("res/o", b"FOE")
    wait_until(lambda: len(rig.reads) == (1 if key_is_new else 2))
    call.await_rounds(3)
    failure = rig.start(rig.receipt(timeout=0)).failure()
    assert failure.reason == Reason.REASON_NOT_VERIFIED
    assert "other content" in failure.message
    assert call.verdicts == []


@pytest.mark.parametrize("level", ["content", "size"])
def test_another_size_never_passes(rig, level):
    rig.bucket.put("res/o", b"longer")
    failure = rig.start(rig.receipt(timeout=0, verify=level)).failure()
    assert "6 bytes instead of 3" in failure.message
    assert rig.reads == []


def test_the_size_level_accepts_an_older_object_of_that_size(rig):
    rig.bucket.put("res/o", b"OLD")
    assert rig.start(rig.receipt(verify="size")).evidence() == ["size"]
    assert rig.reads == []


@pytest.mark.parametrize(
    "fault",
    [truncate(2), reset(1), answer(500), answer(412), answer(200, {"ETag": '"newer"'}, b"FOE")],
    ids=["truncated", "reset", "500", "412", "if-match-ignored"],
)
def test_an_interrupted_read_back_is_tried_again(rig, fault):
    rig.bucket.put("res/o", b"NEW")
    faults = [fault]
    rig.proxy.rule = lambda request: faults.pop() if request.method == "GET" and faults else None
    receipt = rig.receipt()
    receipt.export.digest.ClearField("md5")
    assert rig.start(receipt).evidence() == ["read_back"]
    assert len(rig.reads) == 2


def test_stalled_read_backs_delay_no_other_verdict(rig):
    slow = [f"slow/{number}" for number in range(9)]
    rig.proxy.rule = lambda request: (
        None if "quick" in request.path else stall() if request.method == "GET" else OPAQUE
    )
    call = rig.start(*rig.receipts([*slow, "quick"]))
    wait_until(lambda: len(rig.reads) >= 8)
    rig.bucket.put("quick", b"NEW")
    assert [verdict.url for verdict in wait_until(lambda: call.verdicts)] == [
        rig.bucket.url("quick")
    ]
    assert len(rig.reads) == 8
    rig.proxy.rule = lambda request: OPAQUE
    rig.proxy.hang_up()
    assert len(call.evidence()) == 10
