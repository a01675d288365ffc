"""Looks at a task's output buckets while it is staged, so that a typo costs no compute."""

from collections.abc import Iterator

from tesferry.errors import StorageError, describe, failure, quoted
from tesferry.storage import urls
from tesferry.v1.config_pb2 import OutputCheck
from tesferry.v1.plan_pb2 import PlannedOutput, StoragePlan
from tesferry.v1.transfer_pb2 import FileResult, Route
from tesferry_transfer.stores.selection import Stores

_MOST_BUCKETS = 32


def check_output_buckets(
    plan: StoragePlan, stores: Stores, policy: OutputCheck.ValueType
) -> Iterator[FileResult]:
    """A warning or a failure for each bucket that the API cannot use. Each is asked once.

    A store that is down may be back in time, so that is never more than a warning.
    """
    if policy == OutputCheck.OUTPUT_CHECK_SKIP:
        return
    first: dict[str, PlannedOutput] = {}
    for output in plan.outputs:
        is_s3 = len(first) < _MOST_BUCKETS and urls.S3_BUCKET.match(output.url)
        if is_s3 and not stores.is_written_to_mount(output.url):
            first.setdefault(urls.s3_object(output.url).bucket, output)
    for bucket, output in first.items():
        try:
            stores.s3(bucket).check_bucket()
        except StorageError as error:
            message = f"nothing can be published to {quoted(f's3://{bucket}')} now: {error}"
            problem = failure(error.reason, message, field=f"outputs[{output.index}].url")
            if policy == OutputCheck.OUTPUT_CHECK_FAIL and not error.retryable:
                yield FileResult(url=output.url, route=Route.ROUTE_S3, failure=problem)
            else:
                yield FileResult(warning=describe(problem))
            if error.retryable:
                return  # The others would take as long to say the same.
