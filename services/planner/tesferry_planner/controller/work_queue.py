"""Names that need attention, each handed to one thread at a time."""

import threading
from collections.abc import Callable


class WorkQueue:
    """First in, first out. A name that is added again while it waits keeps its place."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[str, None] = {}
        self._taken: set[str] = set()
        self._is_closed = False

    def add(self, name: str) -> None:
        with self._changed:
            self._waiting[name] = None
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def serve(self, handle: Callable[[str], None]) -> None:
        """Call `handle` for name after name, until `close`. Any number of threads may do this."""
        while name := self._take():
            try:
                handle(name)
            finally:
                with self._changed:
                    self._taken.discard(name)

    def _take(self) -> str:
        with self._changed:
            while not self._is_closed:
                if name := next((each for each in self._waiting if each not in self._taken), ""):
                    del self._waiting[name]
                    self._taken.add(name)
                    return name
                self._changed.wait()
        return ""
