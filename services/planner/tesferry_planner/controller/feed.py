"""Every task's record, from one watch, for any number of readers."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tesferry import limits
from tesferry.errors import ClusterError, TesferryError
from tesferry.process.cancellation import CancelToken
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import TaskStatus, WatchTasksResponse
from tesferry_kube import records
from tesferry_kube.api import Api, Object
from tesferry_kube.cache import Cache
from tesferry_kube.records import Record

_HEARTBEAT_SECONDS = 5
_FIRST_LIST_SECONDS = 10


class Feed:
    """The records in `heads` are shared: copy one before changing it."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lock = threading.Lock()
        self._listeners: list[Callable[[Record], None]] = []
        self.heads: Cache[Record] = Cache(
            "ConfigMap", records.HEADS, {}, convert=self._read, index=_line, on_change=self._tell
        )

    @contextmanager
    def listening(self, listener: Callable[[Record], None]) -> Iterator[None]:
        """`listener` gets each record that was added, changed or removed, and must not block."""
        with self._lock:
            self._listeners = [*self._listeners, listener]
        try:
            yield
        finally:
            with self._lock:
                self._listeners = [each for each in self._listeners if each is not listener]

    def quota_wait(self, demand: str) -> str:
        """The `detail` of a task with this demand that waits for quota, or "" if there is none."""
        return next((each.head.status.detail for each in self.heads.group(demand)), "")

    def follow(self, record: Record, cancel: CancelToken) -> Iterator[Record]:
        """One record now, at each change, and every few seconds. Raises once it is gone."""
        changed = threading.Event()
        with (
            self.listening(lambda each: changed.set() if each.name == record.name else None),
            cancel.on_cancel(changed.set),
        ):
            while True:
                cancel.check()
                cached = self.heads.get(record.name)
                if not (cached and cached.uid == record.uid):
                    record = record.reread()  # It is too new for the cache, or is gone.
                elif cached.resource_version > record.resource_version:
                    record = cached
                yield record
                changed.wait(_HEARTBEAT_SECONDS)
                changed.clear()

    def require_list(self) -> None:
        """Raises ClusterError unless `heads` has every task within a few seconds."""
        self.heads.settled.wait(_FIRST_LIST_SECONDS)
        if not self.heads.is_listed:
            if isinstance(error := self.heads.last_error, TesferryError):
                raise ClusterError.from_failures(error.failures)
            raise ClusterError(
                Reason.REASON_UNAVAILABLE, "tasks are still being listed. Try again."
            )

    def _read(self, config_map: Object) -> Record | None:
        return next(Record.each(self._api, [config_map]), None)

    def _tell(self, old: Record | None, new: Record | None) -> None:
        if record := new or old:
            for listener in self._listeners:
                listener(record)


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
            stack.enter_context(feed.listening(note))
            for record in feed.heads.all():
                note(record)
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
            changed.wait(_HEARTBEAT_SECONDS)


def _responses(
    feeds: Sequence[Feed], batch: dict[str, str], sent: dict[str, TaskStatus]
) -> list[WatchTasksResponse]:
    responses, size = [WatchTasksResponse()], 0
    for name, task_id in batch.items():
        if size > limits.MIB:
            responses.append(WatchTasksResponse())
            size = 0
        if not (record := next(filter(None, (feed.heads.get(name) for feed in feeds)), None)):
            if sent.pop(name, None) is not None:
                responses[-1].released_ids.append(task_id)
                size += len(task_id)
        elif sent.get(name) != (status := record.head.status):
            sent[name] = status
            responses[-1].statuses.append(status)
            size += status.ByteSize()
    return responses


def _line(record: Record) -> str:
    return record.head.demand if record.head.waits_for_quota else ""
