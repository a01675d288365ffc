"""What the files of one StageInputs or PublishOutputs call share."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from tesferry.process.cancellation import CancelToken
from tesferry_transfer.filesystem.temporary_files import TemporaryFiles
from tesferry_transfer.scheduling.capacity import Capacity
from tesferry_transfer.scheduling.meter import ByteMeter
from tesferry_transfer.scheduling.part_pool import PartPool
from tesferry_transfer.scheduling.retries import Retrier, RetryPolicy


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


class Call:
    """Holds a call's collaborators, for use from any thread. A store is given those that it uses.

    `owner` is the same for a call and its repeats, and different for any other call. `warnings`
    are for the task's log, and belong to no one file's result.
    """

    def __init__(
        self, capacity: Capacity, task_id: str, owner: str, retries: RetryPolicy, team: str
    ) -> None:
        self.capacity = capacity
        self.task_id = task_id
        self.team = team
        self.cancel = CancelToken()
        self.meter = ByteMeter(capacity, self.cancel)
        self.parts = PartPool(capacity.parts, capacity.part_size, capacity.files)
        self.retrier = Retrier(retries, self.meter, capacity.files)
        self.temporary_files = TemporaryFiles(owner)
        self.warnings: deque[str] = deque()
        self._waits: list[str] = []
        self._opened: dict[Hashable, Any] = {}
        self._opening = threading.Lock()

    def open_once(self, key: Hashable, make: Callable[[], C]) -> C:
        """What `make` opens, shared under `key` until the call is closed."""
        if key not in self._opened:
            with self._opening:
                if key not in self._opened:
                    self._opened[key] = make()
        opened: C = self._opened[key]
        return opened

    @contextmanager
    def waiting_for(self, cause: str) -> Iterator[None]:
        """Show why a file waits, and let other files have its thread's place meanwhile."""
        self._waits.append(cause)
        try:
            with self.capacity.files.idling():
                yield
        finally:
            self._waits.remove(cause)

    def waiting(self) -> str:
        """One line for the task's status, or "" if nothing waits."""
        return self.retrier.waiting() or "".join(self._waits[:1])

    def close(self) -> None:
        """Close the stores. No work may be running."""
        self.temporary_files.close()
        while self._opened:
            self._opened.popitem()[1].close()
