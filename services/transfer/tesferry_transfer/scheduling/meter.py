"""Counts the bytes that a call moves."""

import threading
import time

from tesferry.process.cancellation import CancelToken
from tesferry_transfer.scheduling.capacity import Capacity


class ByteMeter:
    """Every chunk passes here, so this is also where a copy is slowed down or canceled."""

    def __init__(self, capacity: Capacity, cancel: CancelToken) -> None:
        self.total = 0
        self.began_ns = time.time_ns()
        self.cancel = cancel
        self.cores = capacity.cores
        self._pause_after = capacity.pause_after
        self._lock = threading.Lock()

    def moved(self, size: int) -> None:
        """Count bytes, keep to the bandwidth cap, and raise if the call was canceled."""
        with self._lock:
            self.total += size
        if (pause := self._pause_after(size)) > 0:
            self.cancel.sleep(pause)
        self.cancel.check()
