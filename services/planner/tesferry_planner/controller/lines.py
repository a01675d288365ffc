"""The order in which tasks that wait for quota get their claims, Job and Pod.

The Job controller tries a refused Pod again after up to a minute, whatever has come free. So only
the first few tasks of a line have a Job, and those are retried when a Pod ends. Tasks that ask for
different things are in different lines, so that one that needs a GPU holds up none that does not.
"""

import hashlib
import json
import threading
import time
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from tesferry_kube.api import Object

# The Jobs of one line that may be without a Pod.
_WINDOW = 4
_RETRIES_PER_ROUND = 8


class Standing(Enum):
    NEEDS_JOB = auto()
    # A quota refused one of its claims, or its Job.
    JOB_REFUSED = auto()
    NEEDS_POD = auto()
    POD_REFUSED = auto()


@dataclass(order=True)
class _Place:
    submitted: int
    name: str
    demand: str = field(compare=False)
    standing: Standing = field(compare=False)
    last_retry: float = field(default=0, compare=False)
    is_retry_due: bool = field(default=False, compare=False)

    @property
    def line(self) -> tuple[str, bool]:
        """Its demand, and whether it has a Job."""
        return self.demand, self.standing in (Standing.NEEDS_POD, Standing.POD_REFUSED)


class Lines:
    """Tasks by the name of their record. `wake` is called with one whose turn may have come."""

    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._places: dict[str, _Place] = {}
        self._lines: defaultdict[tuple[str, bool], list[_Place]] = defaultdict(list)

    def stand(self, name: str, demand: str, submitted: int, standing: Standing) -> None:
        with self._lock:
            earlier = self._places.get(name)
            if earlier and earlier.standing == standing:
                return
            place = _Place(submitted, name, demand, standing)
            self._remove(name)
            self._places[name] = place
            insort(self._lines[place.line], place)

    def leave(self, name: str) -> None:
        with self._lock:
            self._remove(name)

    def standing(self, name: str) -> Standing | None:
        place = self._places.get(name)
        return place.standing if place else None

    def is_next(self, name: str) -> bool:
        """For a task without a Job: whether it may have one now."""
        with self._lock:
            place = self._places[name]
            has_room = len(self._lines.get((place.demand, True), ())) < _WINDOW
            return has_room and self._lines[place.line][0] is place

    def take_retry(self, name: str) -> bool:
        """Whether a refused task is to try again. It is told so once."""
        with self._lock:
            place = self._places[name]
            is_due, place.is_retry_due = place.is_retry_due, False
            return is_due

    def retry_some(self) -> None:
        """Quota may have come free. Lines take turns, so more lines cost no more."""
        with self._lock:
            refused = [
                place
                for line in self._lines.values()
                for place in line[:_WINDOW]
                if place.standing in (Standing.JOB_REFUSED, Standing.POD_REFUSED)
            ]
            refused.sort(key=lambda place: (place.last_retry, place))
            for place in refused[:_RETRIES_PER_ROUND]:
                place.is_retry_due, place.last_retry = True, time.monotonic()
                self._wake(place.name)

    def _remove(self, name: str) -> None:
        if place := self._places.pop(name, None):
            line = self._lines[place.line]
            del line[bisect_left(line, place)]
            if not line:
                del self._lines[place.line]
            if without_job := self._lines.get((place.demand, False)):
                self._wake(without_job[0].name)


def demand_of(objects: list[Object]) -> str:
    """A digest of all that quotas look at in a task's claims and its Job, which is last."""
    *storage, job = objects
    template = job["spec"]["template"]
    spec = template["spec"]
    asked = [
        [each.get("resources") for each in spec["containers"] + spec.get("initContainers", [])],
        spec.get("priorityClassName"),
        [each["ephemeral"] for each in spec.get("volumes", []) if "ephemeral" in each],
        [[each["spec"].get(key) for key in ("resources", "storageClassName")] for each in storage],
    ]
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]
