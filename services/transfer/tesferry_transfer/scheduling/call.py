"""What the files of one StageInputs or PublishOutputs call share."""

import socket
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

import structlog

from tesferry.errors import StorageError
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.filesystem.temporary_files import TemporaryFiles
from tesferry_transfer.scheduling.capacity import Capacity


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)
T = TypeVar("T")

_PARTS_AT_ONCE = 8


class Call:
    """Cancellation, progress, open stores and temporary files, for use from any thread.

    `owner` is the same for a call and its repeats, and different for any other call.
    """

    def __init__(self, capacity: Capacity, task_id: str, owner: str) -> None:
        self.capacity = capacity
        self.log = structlog.get_logger().bind(task_id=task_id)
        self.drafts = TemporaryFiles(owner)
        self.bytes_moved = 0
        self._cancelled = threading.Event()
        self._sockets: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._opened: dict[Hashable, Any] = {}
        self._opening = threading.Lock()

    def open_once(self, key: Hashable, make: Callable[[], C]) -> C:
        """What `make` opens, shared under `key` until the call is closed."""
        with self._opening:
            if key not in self._opened:
                self._opened[key] = make()
            opened: C = self._opened[key]
        return opened

    def close(self) -> None:
        """No work is running any more."""
        while self._opened:
            self._opened.popitem()[1].close()

    def cancel(self) -> None:
        """Make all work stop at its next chunk, and wake any that is waiting on a socket."""
        with self._lock:
            self._cancelled.set()
            for each in self._sockets:
                with suppress(OSError):
                    socket.socket.shutdown(each, socket.SHUT_RDWR)  # Below any TLS layer.

    def check(self) -> None:
        """Raise if the call was cancelled."""
        if self._cancelled.is_set():
            raise StorageError(Reason.REASON_CANCELED, "the call was cancelled.", retryable=True)

    def sleep(self, seconds: float) -> None:
        if seconds > 0:
            self._cancelled.wait(seconds)
        self.check()

    def moved(self, size: int) -> None:
        """Count bytes, keep to the bandwidth cap, and raise if the call was cancelled."""
        with self._lock:
            self.bytes_moved += size
        self.sleep(self.capacity.pause_after(size))

    @contextmanager
    def interruptible(self, connection: socket.socket) -> Iterator[None]:
        """While this is open, cancelling the call breaks the connection."""
        with self._lock:
            self.check()
            self._sockets.add(connection)
        try:
            yield
        finally:
            with self._lock:
                self._sockets.discard(connection)

    def in_parallel(self, work: Callable[[T], object], parts: Iterable[T]) -> None:
        """Do the parts of one file, stopping at the first error. None is running on return.

        The calling thread works too, so the file advances even when no other thread is free.
        """
        waiting = deque(parts)

        def drain() -> None:
            while True:
                try:
                    part = waiting.popleft()
                except IndexError:
                    return
                try:
                    work(part)
                except BaseException:
                    waiting.clear()
                    raise

        others = [
            self.capacity.parts.submit(drain) for _ in range(min(len(waiting), _PARTS_AT_ONCE) - 1)
        ]
        try:
            drain()
        finally:
            started = [other for other in others if not other.cancel()]
            wait(started)
        for other in started:
            other.result()
