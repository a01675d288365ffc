"""One call's way into the cache, on which every fault becomes a warning."""

import errno
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import structlog

from tesferry.errors import quoted
from tesferry.limits import MIB
from tesferry.v1.config_pb2 import CacheConfig
from tesferry_transfer.cache import counters
from tesferry_transfer.cache.entries import DamagedError
from tesferry_transfer.cache.keys import name_hash
from tesferry_transfer.cache.parts import CachePart, key_of
from tesferry_transfer.cache.watchdog import Pulse, StalledError, supervised
from tesferry_transfer.scheduling.call import Call

log = structlog.get_logger()

T = TypeVar("T")

_WARNINGS = {
    "full": "The input cache is full, so {file} was downloaded and not kept: {cause}.",
    "damaged": "The input cache's copy of {file} was dropped, because {cause}.",
    "stalled": "The input cache is too slow, so inputs are downloaded without it: {cause}.",
    "broken": "The input cache cannot be used, so inputs are downloaded without it: {cause}. Check "
    "Transfer.Cache.Directory.",
    "unfilled": "{file} was downloaded without the input cache, after {cause}.",
}
_KINDS = {DamagedError: "damaged", StalledError: "stalled"}


def stall_seconds(config: CacheConfig) -> float:
    return config.stall_timeout.ToTimedelta().total_seconds() or 30


class CacheAccess:
    """Once the cache has stalled or broken, the rest of the call leaves it alone."""

    def __init__(self, config: CacheConfig, part: CachePart, call: Call) -> None:
        self.part = part
        self.stall_seconds = stall_seconds(config)
        self.smallest_file = (config.min_file_mib or 8) * MIB
        self.is_usable = True
        self._call = call
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._keys: dict[str, set[str]] | None = None

    def attempt(self, work: Callable[[Pulse], T], path: str = "") -> T | None:
        """What `work` returns, or None after a fault. `path` names the input that it is for."""
        if not self.is_usable:
            return None
        try:
            return supervised(work, self.stall_seconds, self._call.cancel)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            kind = "full" if is_full else _KINDS.get(type(error), "broken")
            if kind in ("stalled", "broken"):
                self.is_usable = False
            self.warn(kind, path, error.strerror or str(error))
            return None

    def warn(self, kind: str, path: str, cause: str) -> None:
        """The task's log gets the first of each kind."""
        counters.FAULTS.labels(kind).inc()
        log.warning("the input cache was not used", kind=kind, cause=cause)
        if kind not in self._warned:
            self._warned.add(kind)
            self._call.warnings.append(_WARNINGS[kind].format(file=quoted(path), cause=cause))

    def known_keys(self, url: str) -> set[str]:
        """The versions of a URL that the cache had at the call's first look. It is only a hint."""
        with self._lock:
            if self._keys is None:
                self._keys = defaultdict(set)
                for path in self.attempt(lambda _: self.part.paths("fills", "entries")) or ():
                    self._keys[key_of(path).partition("-")[0]].add(key_of(path))
        return self._keys.get(name_hash(self.part.name, url), set()) if self._keys else set()
