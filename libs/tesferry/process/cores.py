"""Keeps the threads that do small jobs on one core.

A small file or request is many short system calls, and each hands the interpreter lock to another
thread. Waking that thread on another core costs more than the call. A large file is mostly copied
and hashed without the lock, so it gets every core.
"""

import os
import random
import sys
from contextlib import suppress

from tesferry.limits import MIB


class Cores:
    """Each method moves only the thread that calls it."""

    def __init__(self) -> None:
        self._all = os.sched_getaffinity(0) if sys.platform == "linux" else {0}
        self._home = {random.choice(list(self._all))}  # A node's sidecars must not all pick one.

    def gather(self) -> None:
        self._move_to(self._home)

    def spread_for(self, size: int | None) -> None:
        """Use any core if a file is large, or its size is unknown."""
        if size is None or size > MIB:
            self._move_to(self._all)

    def _move_to(self, cores: set[int]) -> None:
        if len(self._all) > 1:
            with suppress(OSError):  # The kubelet can take cores away from a running container.
                os.sched_setaffinity(0, cores)
