"""The lock that lets one replica at a time hand tasks on. It ends with the process that has it."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import func, select

from tesferry_gateway.database.connections import Database

_DISPATCHER_LOCK = 0x7465_7366_0002
_SILENCE = "30s"


@contextmanager
def leadership(database: Database) -> Iterator[Callable[[], object] | None]:
    """None if another replica leads. Otherwise a check, which raises once the lock is lost.

    PostgreSQL takes the lock from a leader that goes 30 seconds without calling the check, as
    one does whose node is lost.
    """
    if database.file:
        with open(f"{database.file}-dispatcher", "wb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_leader = False
            else:
                is_leader = True
            yield (lambda: None) if is_leader else None
        return
    with database.read() as connection:
        if not connection.scalar(select(func.pg_try_advisory_lock(_DISPATCHER_LOCK))):
            yield None
            return
        try:
            connection.execute(select(func.set_config("idle_session_timeout", _SILENCE, False)))
            yield lambda: connection.exec_driver_sql("SELECT 1").close()
        finally:
            connection.invalidate()  # Closing the session is what frees the lock.
