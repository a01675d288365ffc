"""Ctrl-C, SIGTERM and a closed terminal, as one request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class StopSignals:
    """From its creation, a signal no longer ends the process. Only the main thread may use it.

    The first signal raises KeyboardInterrupt, inside `interrupting` only; one that came earlier
    is raised on entry. No other does anything, so clean-up and the final report are never cut.
    """

    def __init__(self) -> None:
        self._received = False
        self._armed = False
        signal.signal(signal.SIGINT, self._receive)
        signal.signal(signal.SIGTERM, self._receive)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As nohup leaves it.
            signal.signal(signal.SIGHUP, self._receive)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        self._armed = True
        try:
            if self._received:
                self._receive()
            yield
        finally:
            self._armed = False

    def _receive(self, *signal_and_frame: object) -> None:
        self._received = True
        if self._armed:
            self._armed = False
            raise KeyboardInterrupt


@contextmanager
def postponed() -> Iterator[None]:
    """Hold back the signals that would interrupt this thread, until the block ends."""
    arrived: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _: arrived.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if is_main and callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)
