"""The one retry policy: exponential backoff with full jitter, or what the server asks for."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

from tesferry.errors import StorageError
from tesferry.rooted import from_os_error
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.transfer_pb2 import Route
from tesferry_transfer import metrics
from tesferry_transfer.call import Call
from tesferry_transfer.drafts import LeftoverError

T = TypeVar("T")

_BACKOFF = tenacity.wait_random_exponential(0.25, max=10)
_LONGEST_RETRY_AFTER = 60


class BusyError(StorageError):
    """The store is overloaded or failing, and may have said how long to stay away."""

    def __init__(self, reason: Reason.ValueType, message: str, retry_after: str = "") -> None:
        super().__init__(reason, message)
        seconds = int(retry_after[:9]) if retry_after.isdecimal() else 0
        self.retry_after = min(seconds, _LONGEST_RETRY_AFTER)


class GaveUpError(StorageError):
    """Every try failed. The caller may repeat its call; an enclosing `retry` does not."""


def retry(call: Call, route: Route.ValueType, action: Callable[[], T]) -> T:
    """Run `action` until it succeeds, fails for good, or has used the configured tries."""

    def attempt() -> T:
        try:
            return action()
        except OSError as error:
            raise from_os_error(error) from None

    def note(state: tenacity.RetryCallState) -> None:
        store = metrics.store_label(route)
        metrics.RETRIES.labels(store).inc()
        call.log.info("trying again", store=store, cause=str(_error_of(state)))

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_attempt(call.capacity.attempts),
            wait=lambda state: _BACKOFF(state) + getattr(_error_of(state), "retry_after", 0),
            before_sleep=note,
            sleep=call.sleep,
        )(attempt)
    except tenacity.RetryError as exhausted:
        last = exhausted.last_attempt.exception()
        assert isinstance(last, StorageError)
        raise GaveUpError(last.reason, f"{last} Tried {call.capacity.attempts} times.") from None


def _error_of(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _may_pass(error: BaseException) -> bool:
    return (
        isinstance(error, StorageError)
        and not isinstance(error, GaveUpError | LeftoverError)
        and error.reason in (Reason.REASON_UNAVAILABLE, Reason.REASON_SOURCE_CHANGED)
    )
