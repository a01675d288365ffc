"""One team's part of the cache: what it holds, who may add to it, and what is evicted."""

import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import structlog

from tesferry.limits import MIB
from tesferry.v1.config_pb2 import CacheConfig
from tesferry_transfer.cache import counters, pins
from tesferry_transfer.cache.entries import DATA, RECORD, DamagedError, Record
from tesferry_transfer.cache.fills import Fill, last_progress
from tesferry_transfer.cache.keys import SourceVersion
from tesferry_transfer.cache.locks import LockFile
from tesferry_transfer.cache.watchdog import Pulse

log = structlog.get_logger()

GIB = 1024 * MIB


@dataclass(frozen=True, slots=True)
class Stored:
    """An entry as it was listed. It `is_in_use` while a task reads it or has it bound."""

    path: str
    size: int
    last_used_ns: int
    is_in_use: bool


@dataclass(frozen=True, slots=True)
class Contents:
    """`entries` are least recently used first, and `fills` are the live ones, by path."""

    entries: list[Stored]
    fills: dict[str, Record]
    task_bytes: int

    @property
    def size(self) -> int:
        filling = sum(record.size for record in self.fills.values())
        return sum(entry.size for entry in self.entries) + filling + self.task_bytes


class CachePart:
    """Methods raise OSError, and block for as long as the filesystem does."""

    def __init__(self, config: CacheConfig, name: str) -> None:
        self.name = name
        self.path = os.path.join(config.directory, name)
        self.max_bytes = int(min(config.max_gib, 2**30) * GIB)

    def create(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
        for name in ("entries", "fills", "tasks"):
            os.makedirs(f"{self.path}/{name}", 0o700, exist_ok=True)

    def entry_path(self, key: str) -> str:
        return f"{self.path}/entries/{key}"

    def paths(self, *kinds: str) -> list[str]:
        """The directories in those of these names."""
        found = []
        for kind in kinds:
            with suppress(FileNotFoundError), os.scandir(f"{self.path}/{kind}") as listing:
                found += [each.path for each in listing if each.is_dir(follow_symlinks=False)]
        return found

    def claim(self, source: SourceVersion, stalled: Collection[str], pulse: Pulse) -> Fill | str:
        """The right to fill the entry, or else the path of the entry or of the fill to wait for.

        Fills in `stalled` are not waited for. They go on, and the first to finish is the entry.
        """
        if found := self.find(source.key, stalled):
            return found
        self.create()
        with self._locked(pulse):
            if found := self.find(source.key, stalled):
                return found
            self._remove_leftovers(pulse)
            self._make_room(source.size, pulse)
            generation = 1 + max(map(_generation, [*self._fills(source.key), *stalled]), default=0)
            path = f"{self.path}/fills/{source.key}.{generation}"
            return Fill(path, self.entry_path(source.key), source, pulse)

    def find(self, key: str, stalled: Collection[str]) -> str:
        """The path of the entry, or of the fill to wait for, or ""."""
        # In this order, since a fill becomes an entry without the part's lock.
        live = [path for path in self._fills(key) if last_progress(path) is not None]
        if all(os.path.exists(f"{self.entry_path(key)}/{name}") for name in (RECORD, DATA)):
            return self.entry_path(key)
        newest = max(live, key=_generation, default="")
        return "" if newest in stalled else newest

    def latest(self, keys: Collection[str], stalled: Collection[str]) -> tuple[str, Record] | None:
        """The path and record of whichever of these entries or fills was active last."""
        found = []
        for path in filter(None, (self.find(key, stalled) for key in keys)):
            with suppress(FileNotFoundError):
                found.append((os.stat(f"{path}/{RECORD}").st_mtime_ns, path))
        path = max(found, default=(0, ""))[1]
        return (path, record) if path and (record := read_record(path)) else None

    def contents(self, pulse: Pulse) -> Contents:
        fills, entries = {}, []
        for path in self.paths("fills"):
            if last_progress(path) is not None and (record := read_record(path)):
                fills[path] = record
        for path in self.paths("entries"):
            pulse.beat()
            with suppress(FileNotFoundError), LockFile(f"{path}/{RECORD}") as lock:
                data, last_used = os.stat(f"{path}/{DATA}"), os.fstat(lock.fd).st_mtime_ns
                is_in_use = data.st_nlink > 1 or not lock.try_lock()
                entries.append(Stored(path, data.st_size, last_used, is_in_use))
        entries.sort(key=lambda entry: entry.last_used_ns)
        return Contents(entries, fills, sum(map(pins.own_bytes, self.paths("tasks"))))

    def prune(self, keep_bytes: int, pulse: Pulse) -> None:
        """Remove what dead processes left, and evict down to `keep_bytes` if that can be done."""
        with self._locked(pulse):
            self._remove_leftovers(pulse)
            contents = self.contents(pulse)
            self._evict(contents.entries, contents.size - keep_bytes, pulse)

    @contextmanager
    def _locked(self, pulse: Pulse) -> Iterator[None]:
        with LockFile(f"{self.path}/lock", create=True) as lock:
            lock.lock(pulse)
            yield

    def _fills(self, key: str) -> list[str]:
        return [path for path in self.paths("fills") if key_of(path) == key]

    def _remove_leftovers(self, pulse: Pulse) -> None:
        for path in self.paths("fills"):
            if last_progress(path) is None:
                shutil.rmtree(path, ignore_errors=True)
        for path in self.paths("entries"):
            pulse.beat()
            if not all(os.path.exists(f"{path}/{name}") for name in (RECORD, DATA)):
                _remove_entry(path)
        for path in self.paths("tasks"):
            pins.release_if_abandoned(path)

    def _make_room(self, size: int, pulse: Pulse) -> None:
        contents = self.contents(pulse)
        promised = sum(record.size for record in contents.fills.values())
        over_limit = contents.size + size - self.max_bytes
        over_disk = promised + size - shutil.disk_usage(self.path).free
        excess = max(over_limit, over_disk)
        evictable = sum(entry.size for entry in contents.entries if not entry.is_in_use)
        if excess > evictable or self._evict(contents.entries, excess, pulse) < excess:
            bound = "Transfer.Cache.MaxGiB" if over_limit >= over_disk else "its disk"
            raise OSError(errno.ENOSPC, f"{bound} leaves no room beside what is in use")

    def _evict(self, entries: list[Stored], wanted: int, pulse: Pulse) -> int:
        """Returns the bytes freed."""
        freed = 0
        for entry in entries:
            if freed >= wanted:
                break
            pulse.beat()
            with suppress(FileNotFoundError), LockFile(f"{entry.path}/{RECORD}") as lock:
                # A link is made under a shared lock, so none can appear after this look.
                if lock.try_lock() and os.stat(f"{entry.path}/{DATA}").st_nlink == 1:
                    _remove_entry(entry.path)
                    freed += entry.size
                    counters.EVICTED_BYTES.inc(entry.size)
                    log.info("cache entry evicted", size=entry.size)
        return freed


def every_part(config: CacheConfig) -> list[CachePart]:
    """Those that exist. Other directories, such as lost+found, are not the cache's."""
    names = sorted(os.listdir(config.directory)) if os.path.lexists(config.directory) else []
    return [CachePart(config, name) for name in names if name.startswith(("team-", "shared"))]


def key_of(path: str) -> str:
    """The key of an entry or a fill."""
    return os.path.basename(path).partition(".")[0]


def read_record(path: str) -> Record | None:
    """The record of an entry or a fill, unless it is gone, damaged or not yet written."""
    with suppress(FileNotFoundError, DamagedError), LockFile(f"{path}/{RECORD}") as file:
        return Record.read(file.fd)
    return None


def _generation(fill_path: str) -> int:
    number = fill_path.rpartition(".")[2]
    return int(number) if number.isdecimal() else 0


def _remove_entry(path: str) -> None:
    for name in (DATA, RECORD):
        with suppress(FileNotFoundError):
            os.unlink(f"{path}/{name}")
    with suppress(OSError):  # A fill has been renamed over it, or NFS keeps an open file there.
        os.rmdir(path)
