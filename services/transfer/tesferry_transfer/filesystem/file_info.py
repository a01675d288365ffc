"""What a store or a filesystem knows about a file, apart from its bytes."""

import os
import time
from dataclasses import dataclass
from typing import Self

# Filesystems round their times, some to two seconds. A later write within that span leaves no mark.
_TIMESTAMP_STEP_NS = 2 * 10**9


@dataclass(frozen=True, slots=True)
class FileInfo:
    """`size` and `mtime_ns` are None where the store does not state them.

    `version` is strong: for one URL, equal versions mean equal bytes. It is "" where the store
    cannot promise that.
    """

    size: int | None
    version: str = ""
    mtime_ns: int | None = None
    executable: bool = False

    @classmethod
    def of(cls, status: os.stat_result, call_began_ns: int) -> Self:
        """A local file's. Its version has the ctime, which no writer can set back."""
        is_settled = time.time_ns() - status.st_ctime_ns > _TIMESTAMP_STEP_NS
        version = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        return cls(
            size=status.st_size,
            version=version if is_settled else "",
            mtime_ns=_plausible_time(status.st_mtime_ns, call_began_ns),
            executable=bool(status.st_mode & 0o111),
        )


def is_unchanged(before: os.stat_result, now: os.stat_result) -> bool:
    return before.st_size == now.st_size and before.st_mtime_ns == now.st_mtime_ns


def _plausible_time(mtime_ns: int, call_began_ns: int) -> int:
    """A time to give a copy. All future times become one, so that no copy is older by chance."""
    return max(mtime_ns, 0) if mtime_ns <= time.time_ns() else call_began_ns
