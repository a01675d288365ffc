"""The threads that move files, which all of a process's calls share."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress


class FileThreads:
    """Runs `concurrency` functions at a time, first come first served. They must not raise.

    A thread that waits out a store's outage does not count, so other tasks' files go on moving.
    It still holds descriptors, so only `most_idle` threads can be excused in this way.
    """

    def __init__(self, concurrency: int, most_idle: int) -> None:
        self._free = concurrency
        self._idle_room = most_idle
        self._queue: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._own_thread = threading.local()
        self._pool = ThreadPoolExecutor(concurrency + most_idle, "file")
        self._pool.submit(lambda: None)  # Start the first thread while that can still fail aloud.

    def submit(self, work: Callable[[], None]) -> None:
        with self._lock:
            self._queue.append(work)
            self._start_queued()

    @contextmanager
    def idling(self) -> Iterator[None]:
        """Let queued work take this thread's place. Any thread may use this.

        The thread goes on at once afterwards, and new work waits until the count is back in bounds.
        """
        with self._lock:
            if is_excused := self._idle_room > 0 and hasattr(self._own_thread, "is_ours"):
                self._idle_room -= 1
                self._free += 1
                self._start_queued()
        try:
            yield
        finally:
            if is_excused:
                with self._lock:
                    self._idle_room += 1
                    self._free -= 1

    def close(self) -> None:
        self._pool.shutdown()

    def _start_queued(self) -> None:
        while self._queue and self._free > 0:
            self._free -= 1
            # If no more threads may be started, the pool keeps the work for one that it has.
            with suppress(RuntimeError):
                self._pool.submit(self._run, self._queue.popleft())

    def _run(self, work: Callable[[], None]) -> None:
        self._own_thread.is_ours = True
        while True:
            work()
            with self._lock:
                if self._free < 0 or not self._queue:
                    self._free += 1
                    return
                work = self._queue.popleft()
