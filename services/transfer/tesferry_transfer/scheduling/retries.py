"""The one retry policy: exponential backoff with full jitter, or what the server asks for."""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import structlog
import tenacity

from tesferry.errors import PASSING_REASONS, StorageError, from_os_error
from tesferry.process.cancellation import CancelToken
from tesferry.process.logs import label
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.transfer_pb2 import Route
from tesferry_transfer import metrics
from tesferry_transfer.filesystem.temporary_files import LeftoverError

log = structlog.get_logger()

P = ParamSpec("P")
T = TypeVar("T")

_BACKOFF = tenacity.wait_random_exponential(0.25, max=10)
_LONGEST_RETRY_AFTER = 60
_CLEAN_UP_ATTEMPTS = 4


class AnswerError(StorageError):
    """A server's refusal, with how long it asked to be left alone, if it did."""

    def __init__(self, reason: Reason.ValueType, message: str, retry_after: str = "") -> None:
        super().__init__(reason, message)
        seconds = int(retry_after[:9]) if retry_after.isdecimal() else 0
        self.retry_after = min(seconds, _LONGEST_RETRY_AFTER)


class GaveUpError(StorageError):
    """Every try failed. The caller may repeat its call; an enclosing `Retrier.run` does not."""


class Retrier:
    """Retries the requests of one call."""

    def __init__(self, attempts: int, cancel: CancelToken) -> None:
        self._attempts = attempts
        self._cancel = cancel

    def run(
        self, route: Route.ValueType, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `action` until it succeeds, fails for good, or has used the configured tries."""
        return self._retry(route, lambda: action(*args, **kwargs), cleaning_up=False)

    def clean_up(self, route: Route.ValueType, action: Callable[[], T]) -> T:
        """As `run`, but with a few quick tries that go on after the call is canceled."""
        return self._retry(route, action, cleaning_up=True)

    def _retry(self, route: Route.ValueType, action: Callable[[], T], *, cleaning_up: bool) -> T:
        try:
            return _attempt(action)
        except StorageError as error:
            if not _may_pass(error):
                raise
            # tenacity would weigh on every small file, so it starts at the first failure.
            replay = [error]

        def attempt() -> T:
            if replay:
                raise replay.pop()
            return _attempt(action)

        def note(state: tenacity.RetryCallState) -> None:
            if not cleaning_up:
                self._cancel.check()
            store = label(Route.Name(route))
            metrics.RETRIES.labels(store).inc()
            log.info("trying again", store=store, cause=str(_error_of(state)))

        attempts = _CLEAN_UP_ATTEMPTS if cleaning_up else self._attempts
        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(_may_pass),
                stop=tenacity.stop_after_attempt(attempts),
                wait=_BACKOFF if cleaning_up else _as_asked,
                before_sleep=note,
                sleep=time.sleep if cleaning_up else self._cancel.sleep,
            )(attempt)
        except tenacity.RetryError as exhausted:
            last = exhausted.last_attempt.exception()
            assert isinstance(last, StorageError)
            raise GaveUpError(last.reason, f"{last} Tries made: {attempts}.") from None


def _attempt(action: Callable[[], T]) -> T:
    try:
        return action()
    except OSError as error:
        raise from_os_error(error) from None


def _as_asked(state: tenacity.RetryCallState) -> float:
    error = _error_of(state)
    return _BACKOFF(state) + (error.retry_after if isinstance(error, AnswerError) else 0)


def _error_of(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _may_pass(error: BaseException) -> bool:
    return (
        isinstance(error, StorageError)
        and not isinstance(error, GaveUpError | LeftoverError)
        and error.reason in PASSING_REASONS
    )
