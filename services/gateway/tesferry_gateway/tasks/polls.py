"""Answers many polls with one query."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, Protocol

from sqlalchemy import select

from tesferry.v1.task_pb2 import Task
from tesferry_gateway.database.connections import Database
from tesferry_gateway.database.schema import tasks
from tesferry_gateway.tasks.history import StoredTask, could_be_id

_IDS_PER_QUERY = 1000
_SUMMARIES = select(tasks.c.id, tasks.c.owner, tasks.c.team, tasks.c.state)


class PollBatcher:
    """Polls that arrive while one query runs share the next. Nothing is cached, so an answer is
    never older than its request. It serves one event loop at a time."""

    def __init__(self, database: Database) -> None:
        self._reader = _reader_of(database)
        self._waiting: dict[str, list[asyncio.Future[StoredTask | None]]] = {}
        self._querying: asyncio.Task[None] | None = None

    async def poll(self, task_id: str) -> StoredTask | None:
        if not could_be_id(task_id):
            return None
        answer = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(task_id, []).append(answer)
        if self._querying is None or self._querying.done():
            self._querying = asyncio.create_task(self._answer_all())
        found: StoredTask | None = await answer
        return found

    def close(self) -> None:
        self._reader.close()

    async def _answer_all(self) -> None:
        while ids := list(islice(self._waiting, _IDS_PER_QUERY)):
            batch = [(each, answer) for each in ids for answer in self._waiting.pop(each)]
            try:
                found = {
                    task_id: StoredTask(owner, team, Task(id=task_id, state=state))
                    for task_id, owner, team, state in await self._reader.summaries(ids)
                }
            except Exception as error:
                for _, answer in batch:
                    if not answer.cancelled():
                        answer.set_exception(error)
            else:
                for task_id, answer in batch:
                    if not answer.cancelled():
                        answer.set_result(found.get(task_id))


class _Reader(Protocol):
    async def summaries(self, task_ids: Sequence[str]) -> Sequence[Sequence[Any]]:
        """The id, owner, team and state of the tasks that exist."""

    def close(self) -> None: ...


def _reader_of(database: Database) -> _Reader:
    if database.file:
        return _SqliteReader(database)
    from tesferry_gateway.database.poll_connection import PollConnection  # It loads psycopg.

    return PollConnection(database.engine)


class _SqliteReader:
    """It has its own thread, so that polls never wait behind creates in a shared pool."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = ThreadPoolExecutor(1, "polls")

    async def summaries(self, task_ids: Sequence[str]) -> Sequence[Sequence[Any]]:
        def query() -> Sequence[Sequence[Any]]:
            with self._database.read() as connection:
                return connection.execute(_SUMMARIES.where(tasks.c.id.in_(task_ids))).all()

        return await asyncio.wrap_future(self._thread.submit(query))

    def close(self) -> None:
        self._thread.shutdown()
