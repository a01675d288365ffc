"""What one call has to tell its caller, gathered into responses of a bounded size."""

import time
from collections.abc import Iterator

import structlog

from tesferry.errors import failure, quoted
from tesferry.process.logs import label
from tesferry.rpc import parts
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.receipt_pb2 import Receipt
from tesferry.v1.verifier_pb2 import Evidence, FileVerdict, VerifyResponse, Waiting
from tesferry_verifier import metrics
from tesferry_verifier.buckets import Setback

log = structlog.get_logger()

_MOST_WARNINGS = 20
_BATCH = 1000


class ResponseBuffer:
    def __init__(self) -> None:
        self.verified = 0
        self.failed = 0
        self._verdicts: list[FileVerdict] = []
        self._warnings: list[str] = []
        self._warned: set[tuple[str, Setback]] = set()

    @property
    def has_content(self) -> bool:
        return bool(self._verdicts or self._warnings)

    @property
    def is_full(self) -> bool:
        return len(self._verdicts) >= _BATCH

    def verify(self, receipt: Receipt, evidence: Evidence.ValueType) -> None:
        self.verified += 1
        self._add(receipt).evidence = evidence
        metrics.VERDICTS.labels(label(Evidence.Name(evidence)), "").inc()
        if receipt.export.HasField("write_time"):
            written = receipt.export.write_time
            metrics.TIME_TO_VERIFY.observe(
                max(0, time.time() - written.seconds - written.nanos / 1e9)
            )

    def fail(
        self, receipt: Receipt, reason: Reason.ValueType, cause: str, *, retryable: bool = False
    ) -> None:
        self.failed += 1
        message = f"{quoted(receipt.url)} is not verified: {cause}"
        field = f"outputs[{receipt.index}]"
        self._add(receipt).failure.CopyFrom(
            failure(reason, message, field=field, retryable=retryable)
        )
        metrics.VERDICTS.labels("", label(Reason.Name(reason))).inc()

    def warn(self, bucket: str, setback: Setback, seen: str) -> None:
        """Only the first setback of its kind in a bucket is passed on."""
        if (bucket, setback) in self._warned or len(self._warned) == _MOST_WARNINGS:
            return
        self._warned.add((bucket, setback))
        self._warnings.append(f"bucket {quoted(bucket)}: {seen}. Asking again until the deadline.")
        log.warning("bucket did not answer as expected", bucket=bucket, seen=seen)

    def flush(self, waiting: Waiting | None = None) -> Iterator[VerifyResponse]:
        """All that has happened since the last time."""
        verdicts, self._verdicts = self._verdicts, []
        warnings, self._warnings = self._warnings, []
        for batch in parts.batches(verdicts):
            yield VerifyResponse(verdicts=batch)
        if warnings or waiting:
            yield VerifyResponse(warnings=warnings, waiting=waiting)

    def _add(self, receipt: Receipt) -> FileVerdict:
        verdict = FileVerdict(
            sequence=receipt.sequence,
            path=receipt.path,
            url=receipt.url,
            size_bytes=receipt.size_bytes,
        )
        self._verdicts.append(verdict)
        return verdict
