"""The connection to PostgreSQL that polls keep.

It waits on the event loop. A thread, the pool's check and SQLAlchemy's rows would together cost
several times what the query does.
"""

from collections.abc import Sequence
from typing import Any

import psycopg
from sqlalchemy import Engine

from tesferry import ServiceError
from tesferry.v1.failure_pb2 import Reason

_SUMMARIES = "SELECT id, owner, team, state FROM tasks WHERE id = ANY(string_to_array(%s, E'\\n'))"


class PollConnection:
    """It serves one query at a time."""

    def __init__(self, engine: Engine) -> None:
        _, self._settings = engine.dialect.create_connect_args(engine.url)
        self._cursor: psycopg.AsyncCursor[tuple[Any, ...]] | None = None

    async def summaries(self, task_ids: Sequence[str]) -> list[tuple[Any, ...]]:
        """The id, owner, team and state of the tasks that exist. No id may have a line break."""
        while True:
            was_open = self._cursor is not None
            try:
                cursor = self._cursor = self._cursor or await self._connect()
                await cursor.execute(_SUMMARIES, ["\n".join(task_ids)])
                return await cursor.fetchall()
            except psycopg.Error as error:
                self.close()
                if not was_open:  # An old one may only have outlived a restart of the server.
                    cause = str(error).strip().partition("\n")[0]
                    raise ServiceError(
                        Reason.REASON_UNAVAILABLE, f"the gateway's database is unavailable: {cause}"
                    ) from None

    def close(self) -> None:
        if self._cursor:
            self._cursor.connection.pgconn.finish()
        self._cursor = None

    async def _connect(self) -> psycopg.AsyncCursor[tuple[Any, ...]]:
        return (await psycopg.AsyncConnection.connect(**self._settings, autocommit=True)).cursor()
