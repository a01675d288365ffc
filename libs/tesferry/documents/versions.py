"""The versions of the stored formats, and the refusal of any other."""

from tesferry.errors import InvalidError
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import StoragePlan
from tesferry.v1.receipt_pb2 import Receipt

PLAN_VERSION = 4
RECEIPT_VERSION = 1


def check_plan_version(plan: StoragePlan) -> None:
    if plan.version != PLAN_VERSION:
        raise InvalidError(
            Reason.REASON_UNSUPPORTED_VERSION,
            f"this plan is version {plan.version}, and only version {PLAN_VERSION} is read. Finish "
            "and clean up its task with the release that planned it, or plan the task again.",
            field="plan.version",
        )


def check_receipt_version(receipt: Receipt) -> None:
    if receipt.version != RECEIPT_VERSION:
        raise InvalidError(
            Reason.REASON_UNSUPPORTED_VERSION,
            f"this receipt is version {receipt.version}, and only version {RECEIPT_VERSION} is "
            "read. Verify it with the release that issued it, or publish the outputs again.",
            field="receipt.version",
        )
