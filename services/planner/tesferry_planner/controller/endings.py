"""Counts each task that ends, and its sidecar's work, from its head alone."""

import threading
from datetime import UTC

from tesferry import teams
from tesferry_kube.records import Record
from tesferry_worker.task_metrics import TaskMetrics

_METRICS = TaskMetrics("planner")


class Endings:
    """Only a task that it saw before its end is counted, so a new leader counts none again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_counted: dict[str, dict[str, bool]] = {}  # By name, and then by uid.

    def observe(self, record: Record) -> None:
        """A sweep may bring an older head after the watch has brought the last."""
        status, team = record.head.status, record.head.status.team or teams.DEFAULT
        with self._lock:
            of_name = self._is_counted.setdefault(record.name, {})
            is_counted = of_name.setdefault(record.uid, record.has_ended)
            of_name[record.uid] |= record.has_ended
        if not record.has_ended:
            _METRICS.expect(team)
        elif not is_counted:
            lifetime = status.create_time.ToDatetime(UTC), status.end_time.ToDatetime(UTC)
            _METRICS.count(team, status.state, record.head.trace, lifetime, status.interruption)

    def forget(self, name: str) -> None:
        with self._lock:
            self._is_counted.pop(name, None)
