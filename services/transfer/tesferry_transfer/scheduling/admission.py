"""Makes calls queue when the process has too few descriptors for all of them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Admission:
    """Admits `most_calls` at a time, in the order of their arrival."""

    def __init__(self, most_calls: int) -> None:
        self._most_calls = most_calls
        self._queue: list[threading.Event] = []
        self._lock = threading.Lock()

    @contextmanager
    def place(self) -> Iterator[threading.Event]:
        """Hold a place in the queue. The event is set once the call may start."""
        admitted = threading.Event()
        with self._lock:
            self._queue.append(admitted)
            self._admit()
        try:
            yield admitted
        finally:
            with self._lock:
                self._queue.remove(admitted)
                self._admit()

    def _admit(self) -> None:
        for admitted in self._queue[: self._most_calls]:
            admitted.set()
