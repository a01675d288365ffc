"""The threads and bandwidth of one process, which all of its calls share."""

import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tesferry.limits import MIB
from tesferry.process.cores import Cores
from tesferry.v1.config_pb2 import TransferConfig

_SPARE_DESCRIPTORS = 48
_DESCRIPTORS_PER_FILE = 5
_BURST_SECONDS = 0.1


class Capacity:
    """Each thread holds one chunk at a time, so memory is bounded however many tasks there are."""

    def __init__(self, config: TransferConfig, *, shared: bool) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        affordable = max(1, (descriptors - _SPARE_DESCRIPTORS) // _DESCRIPTORS_PER_FILE)
        self.concurrency = config.concurrency or min(32, affordable)
        # One task with slow sources must leave threads for the others.
        self.per_call = max(1, self.concurrency // 2) if shared else self.concurrency
        self.part_size = (config.part_size_mib or 32) * MIB
        self.attempts = config.attempts or 6
        self.idle_timeout = config.idle_timeout.ToTimedelta().total_seconds() or 60
        self.files = ThreadPoolExecutor(self.concurrency, "file")
        self.parts = ThreadPoolExecutor(max(1, self.concurrency // 2), "part")
        self.cores = Cores()
        self._rate = config.bandwidth_mib * MIB
        self._paid_until = 0.0
        self._lock = threading.Lock()

    def pause_after(self, size: int) -> float:
        """The seconds to wait after moving `size` bytes, to stay under the bandwidth cap."""
        if not self._rate:
            return 0
        with self._lock:
            now = time.monotonic()
            self._paid_until = max(self._paid_until, now - _BURST_SECONDS) + size / self._rate
            return self._paid_until - now

    def close(self) -> None:
        self.files.shutdown()
        self.parts.shutdown()
