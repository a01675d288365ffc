"""Receipts, as the transfer service issues them."""

import time

from tesferry.files.digests import Digester
from tesferry.v1.receipt_pb2 import PublishSummary, Receipt
from tesferry.v1.verifier_pb2 import VerifyRequest


def digest_of(content):
    digester = Digester(len(content))
    digester.update(content)
    return digester.digest()


def acknowledged(sequence=0, **fields):
    defaults = {
        "version": 1,
        "publication_id": "publication-1",
        "path": f"/out/{sequence}",
        "url": f"s3://lab/{sequence}",
    }
    return Receipt(sequence=sequence, **defaults | fields)


def exported(endpoint, bucket, key, content, *, sequence=0, timeout=60, verify="content"):
    receipt = acknowledged(sequence, url=f"s3://{bucket}/{key}", size_bytes=len(content))
    export = receipt.export
    export.endpoint, export.bucket, export.key = endpoint, bucket, key
    export.digest.CopyFrom(digest_of(content))
    export.verify = f"VERIFY_LEVEL_{verify.upper()}"
    export.write_time.GetCurrentTime()
    export.deadline.FromNanoseconds(time.time_ns() + int(timeout * 1e9))
    return receipt


def proof_of(*receipts, **summary):
    whole = {"task_id": "task-1", "publication_id": "publication-1", "receipt_count": len(receipts)}
    return VerifyRequest(receipts=receipts, summary=PublishSummary(**whole | summary))
