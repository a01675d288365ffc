"""Orders a task's calls that write under final names.

Such a write over an existing file outlasts its call's cancellation. A later call waits for it, so
that the two never write one file at once, and so that a caller can learn when it has ended.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tesferry_transfer.scheduling.call import Call

_POLL_SECONDS = 0.5


class DirectWrites:
    def __init__(self) -> None:
        self._running: dict[Call, tuple[str, threading.Event]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def turn(self, workspace: str, call: Call) -> Iterator[Iterator[None]]:
        """An iterator that yields now and then while an earlier call on `workspace` still runs.

        One that has moved nothing for the idle timeout, as on a dead mount, is not waited for.
        """
        with self._lock:
            earlier = {
                other: end for other, (its, end) in self._running.items() if its == workspace
            }
            self._running[call] = workspace, threading.Event()
        try:
            yield (_ for other, end in earlier.items() for _ in _waiting(call, other, end))
        finally:
            with self._lock:
                self._running.pop(call)[1].set()


def _waiting(call: Call, earlier: Call, ended: threading.Event) -> Iterator[None]:
    moved, moved_at = earlier.meter.total, time.monotonic()
    while not ended.wait(_POLL_SECONDS):
        call.cancel.check()
        if earlier.meter.total != moved:
            moved, moved_at = earlier.meter.total, time.monotonic()
        elif time.monotonic() - moved_at > call.capacity.idle_timeout:
            return
        yield
