"""Ctrl-C, SIGTERM and a closed terminal, as one request to stop. Only for the main thread."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tesferry import CancelToken

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def cancel_on_signals() -> CancelToken:
    """A token that a signal cancels. From now on, no signal cuts clean-up or a report short."""
    token = CancelToken()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    # A handler runs late if the main thread is blocked, and must not take the token's lock.
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    _handle_stop_signals(lambda *_: None)

    def relay() -> None:
        while os.read(reader, 1)[0] not in _STOP_SIGNALS:
            pass
        token.cancel()

    threading.Thread(target=relay, name="signals", daemon=True).start()
    return token


def interrupt_on_signals() -> None:
    """For work that takes no token: the first signal raises KeyboardInterrupt, no other."""

    def interrupt(*signal_and_frame: object) -> None:
        _handle_stop_signals(lambda *_: None)
        raise KeyboardInterrupt

    _handle_stop_signals(interrupt)


@contextmanager
def deferring_interrupt() -> Iterator[CancelToken]:
    """Under `interrupt_on_signals`, for a block that takes a token. The interrupt follows it.

    An interrupt in the midst of threads and gRPC can be lost, or leave a lock held.
    """
    token = cancel_on_signals()
    try:
        yield token
    finally:
        if token.is_canceled:
            raise KeyboardInterrupt
        interrupt_on_signals()


def _handle_stop_signals(handler: Callable[..., None]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signal.signal(signal.SIGHUP, handler)
