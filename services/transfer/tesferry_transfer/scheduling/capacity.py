"""The threads, descriptors and bandwidth of one process, which all of its calls share."""

import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tesferry.limits import MIB
from tesferry.process.cores import Cores
from tesferry.v1.config_pb2 import TransferConfig
from tesferry_transfer.scheduling.admission import Admission
from tesferry_transfer.scheduling.file_threads import FileThreads

_SPARE_DESCRIPTORS = 48
# A connection of libcurl holds 3. A file has one, itself and its directory; the parts of large
# files have half as many connections again, and as many as there are files are kept alive.
_DESCRIPTORS_PER_FILE = 10
_DESCRIPTORS_PER_IDLE_FILE = 3
# A call keeps its workspace and mounts open, and a few directories in each.
_DESCRIPTORS_PER_CALL = 12
_FEWEST_CALLS = 2
_MOST_IDLE_FILES = 1024
_BURST_SECONDS = 0.1


class Capacity:
    """Each thread holds one chunk at a time, so memory is bounded however many tasks there are."""

    def __init__(self, config: TransferConfig, *, shared: bool) -> None:
        usable = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        affordable = max(1, usable // _DESCRIPTORS_PER_FILE)
        self.concurrency = config.concurrency or min(32, affordable)
        # One task with slow sources must leave threads for the others.
        self.per_call = max(1, self.concurrency // 2) if shared else self.concurrency
        self.part_size = (config.part_size_mib or 32) * MIB
        self.idle_timeout = config.idle_timeout.ToTimedelta().total_seconds() or 60
        # What the files leave goes in thirds to calls, idle files and callers' connections.
        third = max(0, usable - self.concurrency * _DESCRIPTORS_PER_FILE) // 3
        self.admission = Admission(max(_FEWEST_CALLS, third // _DESCRIPTORS_PER_CALL))
        most_idle = min(_MOST_IDLE_FILES, third // _DESCRIPTORS_PER_IDLE_FILE)
        self.files = FileThreads(self.concurrency, most_idle)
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
        self.files.close()
        self.parts.shutdown()
