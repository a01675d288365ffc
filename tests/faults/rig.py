"""One set of served services behind a fault proxy, and the seeded tasks that go through it."""

import itertools
import math
import os
import random
import re
import select
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.faults import census
from tests.faults.trial import OUTAGES, PART_MIB, Trial
from tests.support.ferry import mounted_config
from tests.support.fleet import running_fleet
from tests.support.proxy import fault_proxy

_TASK_ID = re.compile(r"/(t\d+)/")
# The files of earlier tasks are removed, since those of 10,000 would not fit in memory.
_TASKS_KEPT = 200
_TASKS_PER_REPORT = 250


@dataclass
class Tally:
    """How the tasks of one round ended."""

    tasks: int = 0
    faulted: int = 0
    complete: int = 0
    doomed: int = 0
    false_completions: list = field(default_factory=list)
    partial_files: list = field(default_factory=list)
    needless_failures: list = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    seconds: float = 0

    def add(self, trial):
        self.tasks += 1
        self.faulted += bool(trial.faults)
        self.complete += trial.is_complete
        self.doomed += trial.fate != "exported"
        self.faults.update(trial.faults)
        self.partial_files += trial.partial_files
        if trial.false_completion:
            self.false_completions.append(trial.id)
        if trial.fate == "exported" and not trial.is_complete:
            self.needless_failures.append(f"{trial.id}: {trial.record.logs[-1].system_logs[0]}")

    def so_far(self):
        return (
            f"{self.tasks} tasks, {self.faults.total()} faults; false completions: "
            f"{self.false_completions}; needless failures: {self.needless_failures}"
        )


class Rig:
    def __init__(self, seed, bucket, directory):
        self.seed = seed
        self.bucket = bucket
        self.mount, self.workspaces = directory / "mount", directory / "workspaces"
        self.mount.mkdir()
        self.workspaces.mkdir()
        self.fleet = self.client = None
        self._numbers = itertools.count()
        self._running = {}
        self._ended = deque()
        self._temporary_files = []
        self._outage = None
        self.doomed_timeout = 2
        self.outage_seconds = 0
        self.checks_uploads = False

    def round(self, tasks, at_once, seconds=math.inf):
        """Run so many tasks, but start none after `seconds`.

        If all of them fit at once, they also begin to stage together.
        """
        tally, lock, began = Tally(), threading.Lock(), time.monotonic()
        together = threading.Barrier(tasks if tasks <= at_once else 1, timeout=300)
        preparing = threading.Semaphore(8)

        def run(number):
            if time.monotonic() - began > seconds:
                return
            trial = Trial(self, number)
            with preparing:
                trial.prepare()
            self._running[trial.id] = trial
            trial.work(together.wait)
            del self._running[trial.id]
            with lock:
                tally.add(trial)
                if tally.tasks % _TASKS_PER_REPORT == 0:
                    print(tally.so_far(), file=sys.stderr, flush=True)
                self._ended.append(trial)
                oldest = len(self._ended) > _TASKS_KEPT and self._ended.popleft()
            if oldest:
                self._temporary_files.extend(oldest.remove())

        with every(0.5, self._look_for_partial_files), ThreadPoolExecutor(at_once) as workers:
            list(workers.map(run, itertools.islice(self._numbers, tasks)))
        tally.seconds = time.monotonic() - began
        return tally

    @contextmanager
    def killing(self, seconds):
        """Kill and restart each service in turn, after random pauses. Yields the count of kills."""
        kills, chance, names = Counter(), random.Random(self.seed), itertools.cycle(self.fleet)

        def kill():
            time.sleep(chance.uniform(0, seconds))
            kills[name := next(names)] += 1
            self.fleet[name].restart()

        with every(seconds / 2, kill):
            yield kills

    @contextmanager
    def outages(self, seconds_between):
        """Take the whole store away now and then, in each way in turn. Yields their count."""
        count, kinds = Counter(), itertools.cycle(OUTAGES)

        def take_away():
            count[kind := next(kinds)] += 1
            self._outage = OUTAGES[kind]
            time.sleep(self.outage_seconds)
            self._outage = None

        with every(seconds_between, take_away):
            yield count

    def temporary_files(self):
        kept = (path for top in (self.mount, self.workspaces) for path in top.rglob(".tesferry-*"))
        return [*self._temporary_files, *kept]

    def fault_for(self, request):
        named = _TASK_ID.search(request.query.get("prefix") or request.path)
        trial = self._running.get(named and named[1])
        return self._outage or (trial and trial.fault_for(request))

    def _look_for_partial_files(self):
        for trial in list(self._running.values()):
            trial.look_for_partial_files()


@contextmanager
def running_rig(server, directory, seed, **write_settings):
    """`write_settings` are keys of MountedWrite."""
    rig = Rig(seed, server.new_bucket(), directory)
    with fault_proxy(server.endpoint, rig.fault_for) as proxy:
        proxy.requests = deque(maxlen=0)
        proxy.verify_request = _is_still_connected
        config = mounted_config(rig.bucket, write=rig.mount, **write_settings)
        config["GenericS3"][0]["Endpoint"] = proxy.endpoint
        config["Transfer"] = {"PartSizeMiB": PART_MIB, "IdleTimeout": "2s"}
        config["Verifier"] = {"PollInterval": "500ms"}
        environment = os.environ | census.ENVIRONMENT
        with (
            running_fleet(config, program=census.PROGRAM, env=environment) as rig.fleet,
            rig.fleet.client() as rig.client,
        ):
            yield rig


def _is_still_connected(connection, address):
    """A proxy that serves clients who have given up falls ever further behind those who retry."""
    hang_ups = select.poll()
    hang_ups.register(connection, select.POLLRDHUP)
    return not hang_ups.poll(0)


@contextmanager
def every(seconds, action):
    """Repeat an action in the background while the block runs. Its error is raised at the end."""
    ended = threading.Event()

    def repeat():
        while not ended.wait(seconds):
            action()

    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield
        finally:
            ended.set()
        repeating.result()
