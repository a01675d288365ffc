"""Metrics of the tasks that have not ended, read from the database at each scrape."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from tesferry import ServiceError
from tesferry_gateway import metrics
from tesferry_gateway.database.connections import Database
from tesferry_gateway.database.schema import tasks

_BY_TEAM_AND_STATE = (
    select(tasks.c.team, tasks.c.state, func.count(), func.min(tasks.c.changed_at))
    .where(tasks.c.ended_at.is_(None))
    .group_by(tasks.c.team, tasks.c.state)
)


class _Backlog(Collector):
    """Every replica gives the same figures. In a database outage it gives none."""

    database: Database | None = None

    def collect(self) -> Iterator[Metric]:
        labels = ["team", "state"]
        counts = GaugeMetricFamily(
            "tesferry_gateway_tasks", "Tasks that have not ended.", labels=labels
        )
        ages = GaugeMetricFamily(
            "tesferry_gateway_oldest_task_seconds",
            "The longest that one of them has been in its state.",
            labels=labels,
        )
        if self.database:
            with suppress(ServiceError), self.database.read() as connection:
                for team, state, count, since in connection.execute(_BY_TEAM_AND_STATE):
                    metrics.ended_tasks.expect(team)
                    counts.add_metric([team, state], count)
                    ages.add_metric([team, state], (datetime.now(UTC) - since).total_seconds())
        yield from (counts, ages)


COLLECTOR = _Backlog()
REGISTRY.register(COLLECTOR)
