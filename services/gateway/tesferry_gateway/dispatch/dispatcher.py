"""The loop that hands queued tasks on, on whichever replica leads."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Protocol

import structlog

from tesferry import TesferryError
from tesferry.process.logs import crash_fields
from tesferry_gateway import metrics
from tesferry_gateway.database.connections import Database
from tesferry_gateway.database.leadership import leadership
from tesferry_gateway.dispatch.jobs import Jobs
from tesferry_gateway.settings import Settings
from tesferry_gateway.tasks.attempts import Attempt, Attempts
from tesferry_gateway.tasks.history import History
from tesferry_gateway.tasks.progress import Progress
from tesferry_gateway.tasks.task_queue import Capacity, TaskQueue

log = structlog.get_logger()

# How soon the leader sees what another replica has stored. Its own events wake it at once.
_ROUND_SECONDS = 0.25
_SHORTEST_ROUND_SECONDS = 0.02
_STANDBY_SECONDS = 1
_RETENTION_SECONDS = 60
_HANDED_ON_PER_ROUND = 20


class Backend(Protocol):
    """Where attempts run. Only the dispatcher's thread calls it, but for `progress`."""

    jobs: Jobs

    def advance(self, attempts: Sequence[Attempt]) -> None:
        """Start the next step of each unreleased attempt, whichever replica took the last."""

    def progress(self, attempt: Attempt) -> Progress:
        """What an active attempt is doing now. It may take a few seconds, on any thread."""

    def stand_by(self) -> None:
        """Another replica leads."""

    def close(self) -> None:
        """Stop all work, in a state from which the next leader can go on."""


class Dispatcher:
    """It keeps nothing that matters in memory, so a new leader carries on from the database."""

    def __init__(
        self,
        database: Database,
        settings: Settings,
        capacity: Capacity,
        make_backend: Callable[[Callable[[], None]], Backend],
    ) -> None:
        self._database = database
        self._settings = settings
        self._capacity = capacity
        self._queue = TaskQueue(database, settings)
        self._attempts = Attempts(database)
        self._woken = threading.Event()
        self.backend = make_backend(self.wake)
        self._stop_at = math.inf
        self._retention_due = 0.0
        self._thread = threading.Thread(target=self._run, name="dispatcher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, grace: float) -> None:
        """Hand nothing more on. Returns once no job is left, or soon after `grace` seconds."""
        self._stop_at = min(self._stop_at, time.monotonic() + grace)
        self.wake()
        if self._thread.is_alive():
            self._thread.join()

    @property
    def _is_draining(self) -> bool:
        return self._stop_at < math.inf

    @property
    def _is_done(self) -> bool:
        is_idle = not self.backend.jobs.running
        return self._is_draining and (is_idle or time.monotonic() >= self._stop_at)

    def _run(self) -> None:
        while not self._is_done:
            try:
                with leadership(self._database) as check_lock:
                    self.backend.jobs.collect_finished()
                    if check_lock:
                        self._lead(check_lock)
                        self.backend.close()  # Under the lock, so that no successor overlaps.
                        return
                    self.backend.stand_by()
            except TesferryError as error:
                log.warning("dispatching is interrupted", cause=str(error))
            except Exception as error:
                log.error("dispatching failed unexpectedly", **crash_fields(error))
            self._pause(_STANDBY_SECONDS, at_least=0 if self._is_done else _ROUND_SECONDS)
        self.backend.close()

    def _lead(self, check_lock: Callable[[], object]) -> None:
        log.info("this replica hands tasks on")
        with metrics.dispatching.track_inprogress():
            while True:
                check_lock()
                self._round()
                if self._is_done:
                    return
                self._pause(_ROUND_SECONDS, at_least=_SHORTEST_ROUND_SECONDS)

    def _round(self) -> None:
        self.backend.jobs.collect_finished()
        attempts = self._attempts.unreleased()
        if not self._is_draining:
            attempts += self._hand_on([each for each in attempts if each.release_at is None])
        self.backend.jobs.forget_all_but({attempt.id for attempt in attempts})
        self.backend.advance(attempts)
        if time.monotonic() >= self._retention_due:
            retention = self._settings.retention
            if not History(self._database).delete_ended_before(datetime.now(UTC) - retention):
                pause = min(_RETENTION_SECONDS, retention.total_seconds())
                self._retention_due = time.monotonic() + pause

    def _hand_on(self, active: list[Attempt]) -> list[Attempt]:
        new: list[Attempt] = []
        while attempt := self._queue.hand_on(active + new, self._capacity):
            new.append(attempt)
            if len(new) == _HANDED_ON_PER_ROUND:
                self.wake()
                break
        return new

    def _pause(self, seconds: float, *, at_least: float) -> None:
        """A burst of events shares one round."""
        time.sleep(at_least)
        if not self._is_done:
            self._woken.wait(seconds - at_least)
        self._woken.clear()
