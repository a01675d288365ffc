"""Moves the parts of one large file in parallel."""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from typing import TypeVar

from tesferry_transfer.scheduling.file_threads import FileThreads

T = TypeVar("T")

_PARTS_AT_ONCE = 8
# A part that takes longer may be waiting out an outage.
_STRAGGLER_SECONDS = 5


class PartPool:
    """`part_size` is the configured size of one part, in bytes."""

    def __init__(self, threads: Executor, part_size: int, files: FileThreads) -> None:
        self.part_size = part_size
        self._threads = threads
        self._files = files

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

        # A pool that cannot start a thread raises, yet may run the work later. Futures that are
        # made here can be canceled even then.
        others = [Future[None]() for _ in range(min(len(waiting), _PARTS_AT_ONCE) - 1)]
        with suppress(RuntimeError):
            for other in others:
                self._threads.submit(contextvars.copy_context().run, _fulfil, other, drain)
        try:
            drain()
        finally:
            started = [other for other in others if not other.cancel()]
            if wait(started, _STRAGGLER_SECONDS).not_done:
                with self._files.idling():
                    wait(started)
        for other in started:
            other.result()


def _fulfil(future: Future[None], work: Callable[[], None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)
