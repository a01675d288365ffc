"""The planner's tasks, as one WatchTasks stream tells of them."""

import threading
from collections.abc import Callable
from contextlib import suppress

import structlog

from tesferry import CanceledError, CancelToken, Client, TesferryError
from tesferry.process.logs import crash_fields
from tesferry.v1.planner_pb2 import TaskStatus, WatchTasksResponse
from tesferry_gateway.tasks.history import TASK_ID_PREFIX

log = structlog.get_logger()

PAUSE_SECONDS = 2


class PlannerFeed:
    """Follows the stream on a thread, and calls `wake` after each change, until it is closed."""

    def __init__(self, client: Client, wake: Callable[[], None]) -> None:
        self.statuses: dict[str, TaskStatus] = {}
        self.is_whole = False
        """Whether `statuses` has every task, but for those that were submitted just now."""
        self.is_reachable = False
        """Whether the planner answers, if only with a refusal."""
        self.problem = ""
        self._client = client
        self._wake = wake
        self._closed = CancelToken()
        threading.Thread(target=self._follow, name="planner-feed", daemon=True).start()

    def close(self) -> None:
        self._closed.cancel()

    def _follow(self) -> None:
        with suppress(CanceledError):
            while True:
                try:
                    self._client.watch_tasks(
                        self._apply, id_prefix=TASK_ID_PREFIX, cancel=self._closed
                    )
                except TesferryError as error:
                    self._closed.check()
                    log.warning("cannot follow the planner's tasks", cause=str(error))
                    self.is_whole, self.is_reachable = False, not error.retryable
                    self.problem = str(error)
                except Exception as error:
                    self._closed.check()
                    log.error(
                        "following the planner's tasks failed unexpectedly", **crash_fields(error)
                    )
                    self.is_whole = False
                self._closed.sleep(PAUSE_SECONDS)

    def _apply(self, response: WatchTasksResponse) -> None:
        if response.snapshot_start:
            self.is_whole, self.statuses = False, {}
        for status in response.statuses:
            # A copy, since a part of a message keeps all of that message in memory.
            self.statuses[status.task_id] = TaskStatus.FromString(status.SerializeToString())
        for task_id in response.released_ids:
            self.statuses.pop(task_id, None)
        self.is_whole |= response.snapshot_end
        self.is_reachable, self.problem = True, ""
        self._wake()
