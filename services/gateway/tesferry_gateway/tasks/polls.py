"""Answers many polls with one query."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from tesferry_gateway.tasks.history import History, StoredTask

_IDS_PER_QUERY = 1000


class PollBatcher:
    """Polls that arrive while one query runs share the next. Nothing is cached, so an answer is
    never older than its request. It serves one event loop at a time."""

    def __init__(self, history: History) -> None:
        self._history = history
        # Its own thread, so that polls never wait behind creates in a shared pool.
        self._thread = ThreadPoolExecutor(1, "polls")
        self._waiting: dict[str, list[asyncio.Future[StoredTask | None]]] = {}
        self._querying: asyncio.Task[None] | None = None

    async def poll(self, task_id: str) -> StoredTask | None:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(task_id, []).append(answer)
        if self._querying is None or self._querying.done():
            self._querying = asyncio.create_task(self._answer_all())
        found: StoredTask | None = await answer
        return found

    def close(self) -> None:
        self._thread.shutdown()

    async def _answer_all(self) -> None:
        loop = asyncio.get_running_loop()
        while ids := list(islice(self._waiting, _IDS_PER_QUERY)):
            batch = [(each, answer) for each in ids for answer in self._waiting.pop(each)]
            query = loop.run_in_executor(self._thread, self._history.get_minimal, ids)
            await asyncio.wait([query])
            for task_id, answer in batch:
                if answer.cancelled():
                    continue
                if error := query.exception():
                    answer.set_exception(error)
                else:
                    answer.set_result(query.result().get(task_id))
