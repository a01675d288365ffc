"""The controller of a namespace, which runs in whichever planner holds its Lease."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import copy_context
from copy import copy

import structlog

from tesferry import teams
from tesferry.errors import CanceledError, ClusterError
from tesferry.process.cancellation import CancelToken
from tesferry.v1.config_pb2 import KubernetesConfig
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import Phase
from tesferry_kube import lease
from tesferry_kube.api import Api
from tesferry_kube.records import Record
from tesferry_planner import metrics
from tesferry_planner.controller.endings import Endings
from tesferry_planner.controller.feed import Feed
from tesferry_planner.controller.reconcile import Reconciler
from tesferry_planner.controller.supervision import note_lost_worker
from tesferry_planner.controller.views import CachedView, with_role
from tesferry_planner.controller.work_queue import WorkQueue

log = structlog.get_logger()

_THREADS = 8
_RENEW_SECONDS = 5
_TICK_SECONDS = 1
_RECHECK_SECONDS = 3
_NO_LEASE_TO_BE_HAD = (Reason.REASON_ACCESS_DENIED, Reason.REASON_NO_SPACE)


def stand_for_election(api: Api, feed: Feed, section: KubernetesConfig, stop: CancelToken) -> None:
    """Run a Controller whenever this planner has the Lease, until `stop`."""
    held, controller = lease.Lease(api), None
    metrics.IS_LEADER.labels(api.team or teams.DEFAULT).set(0)
    pause = min(_RENEW_SECONDS, sweep_seconds(section))
    renewed, has_warned = -float("inf"), False
    with suppress(CanceledError):
        while True:
            try:
                renewed = time.monotonic() if held.acquire() else -float("inf")
            except Exception as error:
                if getattr(error, "reason", None) not in _NO_LEASE_TO_BE_HAD:
                    metrics.count_failure("the Lease was not renewed", error)
                else:
                    if not has_warned:
                        log.warning("without a Lease, every planner reconciles", cause=str(error))
                    renewed, has_warned = time.monotonic(), True
            is_leader = time.monotonic() - renewed < lease.DURATION.seconds - _RENEW_SECONDS
            if is_leader and not controller:
                controller = Controller(api, feed, section)
            elif controller and not is_leader:
                controller.close()
                controller = None
            stop.sleep(pause)
    if controller:
        controller.close()
    with suppress(ClusterError):  # It runs out by itself.
        held.release()


class Controller:
    """Reconciles each task when it or one of its objects changes, and all of them at each sweep.

    A sweep reads only caches. It runs from construction until `close`.
    """

    def __init__(self, api: Api, feed: Feed, section: KubernetesConfig) -> None:
        self._feed = feed
        self._team = api.team or teams.DEFAULT
        self._sweep_seconds = sweep_seconds(section)
        self._stop = CancelToken()
        self._queue = WorkQueue()
        self._quota_freed = threading.Event()
        self._view = CachedView(self._queue.add, self._quota_freed.set)
        self._reconciler = Reconciler(section, self._view, self._queue.add)
        self._rechecks: dict[str, float] = {}
        self._endings = Endings()
        # The version that a task was at before this controller last wrote to it.
        self._outdated: dict[str, int] = {}
        # The UID of a record that it has deleted, until the cache has lost that too.
        self._deleted: dict[str, str] = {}
        self._threads = [
            start_thread(cache.run, api, cache_pause(section), report_cache_failure, self._stop)
            for cache in self._view.caches
        ]
        self._threads.append(start_thread(self._run))
        metrics.IS_LEADER.labels(self._team).set(1)
        log.info("leading")

    def close(self) -> None:
        self._stop.cancel()
        self._queue.close()
        self._threads[-1].join()
        self._reconciler.close()
        metrics.IS_LEADER.labels(self._team).set(0)
        log.info("no longer leading")

    def _run(self) -> None:
        with suppress(CanceledError), ExitStack() as stack:
            stack.enter_context(self._feed.listening(self._head_changed))
            while not all(each.settled.is_set() for each in (self._feed.heads, *self._view.caches)):
                self._stop.sleep(0.05)
            self._sweep()
            for _ in range(_THREADS):
                stack.callback(start_thread(self._queue.serve, self._handle).join)
            self._keep_time()

    def _keep_time(self) -> None:
        tick = min(_TICK_SECONDS, self._sweep_seconds)
        next_sweep = time.monotonic() + self._sweep_seconds
        retry_pause, next_retry = tick, 0.0
        while True:
            self._stop.sleep(tick)
            now = time.monotonic()
            if now >= next_sweep:
                next_sweep = now + self._sweep_seconds
                self._sweep()
            for name, due in self._rechecks.copy().items():
                if due <= now:
                    self._rechecks.pop(name, None)
                    self._queue.add(name)
            if self._quota_freed.is_set():
                self._quota_freed.clear()
                retry_pause, next_retry = tick, now
            # A quota's usage falls a little after an object goes, and its limit may be raised.
            if now >= next_retry:
                self._reconciler.lines.retry_some()
                retry_pause = min(2 * retry_pause, self._sweep_seconds)
                next_retry = now + retry_pause

    def _sweep(self) -> None:
        found = self._feed.heads.all()
        waiting = sum(record.head.waits_for_quota for record in found)
        metrics.WAITING_FOR_QUOTA.labels(self._team).set(waiting)
        for record in sorted(found, key=lambda each: each.head.status.create_time.ToNanoseconds()):
            self._endings.observe(record)
            self._queue.add(record.name)

    def _head_changed(self, record: Record) -> None:
        self._endings.observe(record)
        self._queue.add(record.name)
        if record.has_ended:  # Its claims and its Job are going.
            self._quota_freed.set()

    def _handle(self, name: str) -> None:
        deleted, cached = self._view.take_deleted_pods(name), self._feed.heads.get(name)
        if not cached:
            self._outdated.pop(name, None)
            self._deleted.pop(name, None)
            self._endings.forget(name)
            self._reconciler.forget(name)
            return
        if self._deleted.get(name) == cached.uid:
            return
        if self._outdated.get(name) == cached.resource_version and not deleted:
            return  # The watch is about to bring the later one.
        record, is_timed = copy(cached), True
        with structlog.contextvars.bound_contextvars(task_id=record.task_id):
            try:
                note_lost_worker(record, with_role(deleted, "worker"))
                is_timed = self._reconciler.reconcile(record)
            except Exception as error:  # One damaged task must not stop the rest.
                if getattr(error, "reason", None) != Reason.REASON_NOT_FOUND:
                    metrics.count_failure("a task was not reconciled", error)
        # A task that ended during this pass has not been cleaned up by it.
        if cached.has_ended and record.head.status.phase == Phase.PHASE_RELEASING and not is_timed:
            self._deleted[name] = cached.uid
        elif record.resource_version != cached.resource_version:
            self._outdated[name] = cached.resource_version
        # Without the right to list Jobs, each look at a waiting task costs a request.
        if is_timed and (self._view.jobs.is_listed or record.has_ended):
            self._rechecks[name] = time.monotonic() + _RECHECK_SECONDS


def start_thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    """Its log lines name the same team as this thread's."""
    run = copy_context().run
    thread = threading.Thread(target=run, args=(target, *arguments), name="controller", daemon=True)
    thread.start()
    return thread


def report_cache_failure(kind: str, error: Exception) -> None:
    with structlog.contextvars.bound_contextvars(kind=kind):
        metrics.count_failure("a list or watch failed", error)


def sweep_seconds(section: KubernetesConfig) -> float:
    return section.sweep_interval.ToTimedelta().total_seconds()


def cache_pause(section: KubernetesConfig) -> float:
    """The longest pause before a failed list or watch is tried again."""
    return min(10, sweep_seconds(section))
