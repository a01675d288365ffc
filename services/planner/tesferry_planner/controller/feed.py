"""Every task's record, from one watch, for any number of readers."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

from tesferry import limits
from tesferry.errors import ClusterError, TesferryError
from tesferry.process.cancellation import CancelToken
from tesferry.tasks import sentences
from tesferry.tasks.records import Record, RecordStore
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import TaskStatus, WatchTasksResponse
from tesferry_planner import metrics
from tesferry_planner.threads import start_thread

HEARTBEAT_SECONDS = 5
_FIRST_LIST_SECONDS = 10


class Feed:
    """It watches from construction until `stop`. Its records are shared: copy one to change it."""

    def __init__(self, store: RecordStore[Any], longest_pause: float, stop: CancelToken) -> None:
        self.is_listed = False
        self._lock = threading.RLock()
        self._records: dict[str, Record] = {}
        self._listeners: list[Callable[[Record], None]] = []
        self._tried = threading.Event()
        self._last_error: Exception | None = None
        start_thread(store.watch, self._changed, self._listed, longest_pause, stop)

    def get(self, name: str) -> Record | None:
        return self._records.get(name)

    def all(self) -> list[Record]:
        """Oldest first."""
        with self._lock:
            found = list(self._records.values())
        return sorted(found, key=lambda each: each.state.status.create_time.ToNanoseconds())

    @contextmanager
    def listening(
        self, listener: Callable[[Record], None], *, replay: bool = False
    ) -> Iterator[None]:
        """`listener` gets each record that was added, changed or removed, and must not block.

        With `replay`, it first gets each one that is there.
        """
        with self._lock:
            for record in self.all() if replay else ():
                listener(record)
            self._listeners.append(listener)
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)

    def follow(self, record: Record, seconds: float, cancel: CancelToken) -> Iterator[Record]:
        """One record now, at each change, and every few `seconds`. Raises once it is gone."""
        changed = threading.Event()
        with (
            self.listening(lambda each: changed.set() if each.name == record.name else None),
            cancel.on_cancel(changed.set),
        ):
            while True:
                cancel.check()
                cached = self.get(record.name)
                if not (cached and cached.uid == record.uid):
                    record = record.reread()  # It is too new for the feed, or is gone.
                elif cached.revision > record.revision:
                    record = cached
                yield record
                changed.wait(seconds)
                changed.clear()

    def require_list(self) -> None:
        """Raises ClusterError unless it has every task within a few seconds."""
        self._tried.wait(_FIRST_LIST_SECONDS)
        if not self.is_listed:
            if isinstance(error := self._last_error, TesferryError):
                raise ClusterError.from_failures(error.failures)
            raise ClusterError(
                Reason.REASON_UNAVAILABLE, "tasks are still being listed. Try again."
            )

    def _changed(self, name: str, new: Record | None) -> None:
        with self._lock:
            record = new or self._records.pop(name)
            if new:
                self._records[name] = new
            for listener in self._listeners:
                listener(record)

    def _listed(self, error: Exception | None) -> None:
        if error:
            metrics.count_failure("tasks could not be listed or watched", error)
        self.is_listed |= not error
        self._last_error = error
        self._tried.set()


def status_of(record: Record) -> TaskStatus:
    """What callers get, with the sentence for people."""
    status = copy(record.state.status)
    status.detail = sentences.of_status(status)
    return status


def follow_all(
    feeds: Sequence[Feed], id_prefix: str, cancel: CancelToken
) -> Iterator[WatchTasksResponse]:
    """A slow reader costs one name for each task, however often they change."""
    changed, lock = threading.Event(), threading.Lock()
    pending: dict[str, str] = {}
    sent: dict[str, TaskStatus] = {}

    def note(record: Record) -> None:
        if record.task_id.startswith(id_prefix):
            with lock:
                pending[record.name] = record.task_id
            changed.set()

    with ExitStack() as stack, cancel.on_cancel(changed.set):
        for feed in feeds:
            stack.enter_context(feed.listening(note, replay=True))
        is_snapshot = True
        while True:
            changed.clear()
            cancel.check()
            with lock:
                batch, pending = pending, {}
            responses = _responses(feeds, batch, sent)
            responses[0].snapshot_start = responses[-1].snapshot_end = is_snapshot
            yield from responses
            is_snapshot = False
            changed.wait(HEARTBEAT_SECONDS)


def _responses(
    feeds: Sequence[Feed], batch: dict[str, str], sent: dict[str, TaskStatus]
) -> list[WatchTasksResponse]:
    responses, size = [WatchTasksResponse()], 0
    for name, task_id in batch.items():
        if size > limits.MIB:
            responses.append(WatchTasksResponse())
            size = 0
        if not (record := next(filter(None, (feed.get(name) for feed in feeds)), None)):
            if sent.pop(name, None) is not None:
                responses[-1].released_ids.append(task_id)
                size += len(task_id)
        elif sent.get(name) != (status := status_of(record)):
            sent[name] = status
            responses[-1].statuses.append(status)
            size += status.ByteSize()
    return responses
