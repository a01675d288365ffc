"""Keeps a restored backup from running again the tasks that have run since it was made."""

from collections.abc import Set
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, false, select, true, update

from tesferry_gateway.database.connections import Database
from tesferry_gateway.database.schema import attempts, queue, tasks
from tesferry_gateway.needs import Needs
from tesferry_gateway.tasks.attempts import add_attempt
from tesferry_gateway.tasks.pauses import EVERY_TEAM, Pauses
from tesferry_gateway.tasks.task_queue import Member, dequeue

_OF_TASK = tasks.c.id.label("task_id"), tasks.c.created_at
# A task's first attempt has the task's id.
_QUEUED = select(queue, tasks.c.id, *_OF_TASK, true().label("is_queued")).join(tasks)
_UNSENT = (
    select(attempts, *_OF_TASK, false().label("is_queued"))
    .join(tasks)
    .where(attempts.c.release_at.is_(None), ~attempts.c.is_submitted)
)


class Submissions(NamedTuple):
    """Every attempt that a planner got, of the tasks that were created after `since`."""

    since: datetime
    attempt_ids: Set[str]


def mark_submitted(backup: Database, replaced: Database, submissions: Submissions | None) -> int:
    """Mark each waiting task that is known to have run or ended since the backup as submitted.

    A gateway then asks the planner for its result, and never submits it. Returns the number of
    waiting tasks of which neither the replaced database nor `submissions` can tell.
    """
    # An earlier restore may have paused it, because it could not tell either.
    is_paused = any(each.team == EVERY_TEAM for each in Pauses(replaced).all())
    doubtful = 0
    with backup.write() as writing, replaced.read() as reading:
        for row in [*writing.execute(_UNSENT), *writing.execute(_QUEUED)]:
            same_task = select(tasks.c.ended_at).where(tasks.c.id == row.task_id)
            latest = reading.execute(same_task).first()
            was_submitted = submissions and row.id in submissions.attempt_ids
            if was_submitted or (latest and latest.ended_at):
                _mark(writing, row)
            else:
                is_covered = submissions and submissions.since <= row.created_at
                doubtful += not (is_covered or (latest and not is_paused))
    return doubtful


def _mark(writing: Connection, row: Row[Any]) -> None:
    if row.is_queued:
        dequeue(writing, Member(row.team, row.owner), row.task_number)
        add_attempt(writing, row.task_number, Needs.in_row(row))
    sent = update(attempts).where(attempts.c.id == row.id)
    writing.execute(sent.values(sent_at=datetime.now(UTC), is_submitted=True, hold=None))
