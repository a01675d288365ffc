"""Attempts on this machine, each on a thread."""

import sys
import uuid
from collections.abc import Callable, Sequence
from functools import partial

from tesferry import CancelToken, Client
from tesferry_gateway.database.connections import Database
from tesferry_gateway.dispatch.jobs import Jobs
from tesferry_gateway.dispatch.local_run import LocalRun
from tesferry_gateway.settings import Settings
from tesferry_gateway.tasks.attempts import Attempt, Attempts, SupersededError
from tesferry_gateway.tasks.progress import Progress
from tesferry_worker.runtimes.host import HostRuntime

_CLOSING_SECONDS = 20


class LocalBackend:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        client: Client,
        runtime: HostRuntime,
        wake: Callable[[], None],
    ) -> None:
        self.jobs = Jobs(sys.maxsize, wake)  # MaxActive is the bound.
        self._attempts = Attempts(database, runner=uuid.uuid4().hex)
        self._settings = settings
        self._client = client
        self._closing = CancelToken()
        self._runs: dict[str, LocalRun] = {}
        self._new_run = partial(LocalRun, self._attempts, settings, client, runtime, self._closing)

    def advance(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            self.jobs.start(attempt, self.release if attempt.release_at else self.run)
        wanted = {each.id for each in attempts if not (each.release_at or each.is_canceling)}
        for job in self.jobs.running.values():
            if job.step == self.run and job.attempt.id not in wanted:
                job.cancel.cancel()

    def progress(self, attempt: Attempt) -> Progress:
        """Only the replica that runs the attempt knows more than is stored."""
        run = self._runs.get(attempt.id)
        return run.progress() if run else Progress()

    def stand_by(self) -> None:
        """Stop the runs that the new leader has taken over."""
        for job in self.jobs.running.values():
            try:
                if job.step == self.run:
                    self._attempts.record(job.attempt)
            except SupersededError:
                job.cancel.cancel()

    def close(self) -> None:
        self._closing.cancel()
        for job in self.jobs.running.values():
            if job.step == self.run:
                job.cancel.cancel()
        self.jobs.wait(_CLOSING_SECONDS)
        self.jobs.close()

    def run(self, attempt: Attempt, cancel: CancelToken) -> None:
        if attempt.is_canceling:
            cancel.cancel()
        run = self._runs[attempt.id] = self._new_run(attempt, cancel)
        try:
            keeps_workspace = run.run_to_end()
        finally:
            del self._runs[attempt.id]
        if not keeps_workspace:
            self.release(attempt, cancel)

    def release(self, attempt: Attempt, cancel: CancelToken) -> None:
        self._client.remove_workspace(attempt.id, self._settings.work_dir / attempt.id)
        self._attempts.forget(attempt)
