"""The queue: adding tasks, canceling them, and choosing which to hand on next."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import Connection, delete, func, insert, select, update
from sqlalchemy.dialects import postgresql, sqlite

from tesferry import TesferryError, limits
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import TaskTrace
from tesferry.v1.task_pb2 import State, Task
from tesferry_gateway import metrics
from tesferry_gateway.database.connections import Database
from tesferry_gateway.database.schema import attempts, owners, queue, requests, tags, tasks
from tesferry_gateway.settings import Settings
from tesferry_gateway.tasks.attempts import Attempt, add_attempt
from tesferry_gateway.tasks.history import could_be_id, tag_digest

_NEVER = datetime.fromtimestamp(0, UTC)
# Sums of sizes such as 0.1 GB are not exact.
_ROUNDING_GB = 1e-6


class QueueFullError(TesferryError):
    """The owner has as many tasks or bytes queued as are allowed. Nothing was stored."""


@dataclass(frozen=True)
class Capacity:
    """The cores and memory that active tasks share."""

    cores: float
    memory_gb: float

    def holds(self, cores: float, memory_gb: float) -> bool:
        return cores <= self.cores and memory_gb <= self.memory_gb + _ROUNDING_GB


class TaskQueue:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings
        row = sqlite.insert(owners) if database.file else postgresql.insert(owners)
        self._add_to_totals = row.on_conflict_do_update(
            index_elements=[owners.c.owner],
            set_={
                name: owners.c[name] + row.excluded[name]
                for name in ("queued_tasks", "queued_bytes")
            },
        ).returning(owners.c.queued_tasks, owners.c.queued_bytes)

    def add(self, task: Task, owner: str, team: str) -> None:
        """Store a task that has a new id. Raises QueueFullError."""
        body, resources = task.SerializeToString(), task.resources
        digests = {
            tag_digest(key, each) for key, value in task.tags.items() for each in ("", value)
        }
        totals = {"owner": owner, "queued_tasks": 1, "queued_bytes": len(body), "served_at": _NEVER}
        row = {
            "id": task.id,
            "owner": owner,
            "team": team,
            "name": task.name.encode(),
            "state": "QUEUED",
        }
        needs = {"size": len(body), "cores": resources.cpu_cores, "memory_gb": resources.ram_gb}
        with self._database.write() as connection:
            self._check_caps(*connection.execute(self._add_to_totals, totals).one())
            number = connection.scalar(
                insert(tasks).returning(tasks.c.number), {**row, "created_at": datetime.now(UTC)}
            )
            key = {"task_number": number}
            connection.execute(insert(requests), {**key, "body": body})
            connection.execute(insert(queue), {**key, **needs, "owner": owner})
            if digests:
                connection.execute(insert(tags), [{**key, "digest": each} for each in digests])

    def cancel(self, task_id: str, owner: str | None) -> bool:
        """End a queued task, or mark an active one CANCELING. False if there is no such task."""
        if not could_be_id(task_id):
            return False
        with self._database.write() as connection:
            task = connection.execute(select(tasks).where(tasks.c.id == task_id)).first()
            if task is None or owner not in (None, task.owner):
                return False
            change = update(tasks).where(tasks.c.number == task.number, tasks.c.ended_at.is_(None))
            if _remove(connection, task.owner, task.number):
                now = datetime.now(UTC)
                connection.execute(change.values(state="CANCELED", ended_at=now))
                lifetime = task.created_at, now
                metrics.ended_tasks.count(task.team, State.CANCELED, TaskTrace(), lifetime)
            else:
                connection.execute(change.values(state="CANCELING"))
        return True

    def hand_on(self, active: Sequence[Attempt], capacity: Capacity) -> Attempt | None:
        """Make the next task's first attempt, if there is room for it beside `active`.

        The next task is the oldest of the owner who has the fewest active, and among those, of
        the one who was served longest ago. No task overtakes it, so a large one never starves.
        """
        if len(active) >= self._settings.max_active:
            return None
        with self._database.read() as connection:
            waiting = connection.execute(select(owners).where(owners.c.queued_tasks > 0)).all()
            if not waiting:
                return None
            counts = Counter(attempt.owner for attempt in active)
            owner = min(waiting, key=lambda row: (counts[row.owner], row.served_at)).owner
            oldest = select(queue).where(queue.c.owner == owner).order_by(queue.c.task_number)
            head = connection.execute(oldest.limit(1)).first()
        if head is None:
            return None
        # One that no longer fits even an idle machine is handed on, to be refused there.
        if capacity.holds(head.cores, head.memory_gb) and not capacity.holds(
            head.cores + sum(attempt.cores for attempt in active),
            head.memory_gb + sum(attempt.memory_gb for attempt in active),
        ):
            return None
        with self._database.write() as connection:
            if not _remove(connection, owner, head.task_number):
                return None
            served = update(owners).where(owners.c.owner == owner)
            connection.execute(served.values(served_at=datetime.now(UTC)))
            return add_attempt(connection, head.task_number, head.cores, head.memory_gb)

    def counts(self) -> tuple[int, int]:
        """How many tasks are queued, and how many are active."""
        queued = select(func.coalesce(func.sum(owners.c.queued_tasks), 0)).scalar_subquery()
        active = select(func.count()).where(attempts.c.release_at.is_(None)).scalar_subquery()
        with self._database.read() as connection:
            row = connection.execute(select(queued, active)).one()
        return int(row[0]), int(row[1])

    def _check_caps(self, queued_tasks: int, queued_bytes: int) -> None:
        settings = self._settings
        if queued_tasks > settings.max_queued_tasks:
            cap, key = f"{settings.max_queued_tasks} tasks", "MaxQueuedTasks"
        elif queued_bytes > settings.max_queued_bytes:
            cap, key = f"{settings.max_queued_bytes // limits.MIB} MiB of tasks", "MaxQueuedMiB"
        else:
            return
        raise QueueFullError(
            Reason.REASON_LIMIT_EXCEEDED,
            f"one owner may have at most {cap} queued. Wait for some to start, cancel some, or "
            f"ask the operator to raise Gateway.{key}.",
            retryable=True,
        )


def _remove(connection: Connection, owner: str, task_number: int) -> bool:
    """Take a task out of the queue. False if it is not there, because another has taken it."""
    is_owner = owners.c.owner == owner
    connection.execute(select(owners.c.owner).where(is_owner).with_for_update())
    size = connection.scalar(
        delete(queue).where(queue.c.task_number == task_number).returning(queue.c.size)
    )
    if size is not None:
        connection.execute(
            update(owners)
            .where(is_owner)
            .values(
                queued_tasks=owners.c.queued_tasks - 1, queued_bytes=owners.c.queued_bytes - size
            )
        )
    return size is not None
