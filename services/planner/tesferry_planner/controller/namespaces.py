"""Every team's tasks, each in the team's own namespace, under one set of ids.

A namespace that the planner may not read holds up no call about a task in another.
"""

from collections.abc import Iterator

import structlog

from tesferry import teams
from tesferry.errors import ClusterError, quoted
from tesferry.process.cancellation import CancelToken
from tesferry.process.logs import bind_team
from tesferry.v1.config_pb2 import Config
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import (
    ListTasksRequest,
    ListTasksResponse,
    TaskStatus,
    WatchTasksResponse,
)
from tesferry.v1.task_pb2 import Task
from tesferry_kube.api import tolerating
from tesferry_kube.settings import with_defaults
from tesferry_planner.controller.feed import follow_all
from tesferry_planner.controller.submitted_tasks import Tasks


class Namespaces:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._by_team = {name: Tasks(_config_of(config, name)) for name in teams.names(config)}

    def start_controllers(self) -> None:
        for team, tasks in self._by_team.items():
            with structlog.contextvars.bound_contextvars(team=team):
                tasks.start_controller()

    def close(self) -> None:
        for tasks in self._by_team.values():
            tasks.close()

    def submit(self, task: Task, team: str, cancel: CancelToken) -> TaskStatus:
        """Raises InvalidError for an unknown team."""
        own = self._by_team[teams.find(self._config, team).name]
        bind_team(team)
        for tasks in self._by_team.values():
            with tolerating(Reason.REASON_ACCESS_DENIED):
                if tasks is not own and tasks.has(task.id):
                    raise ClusterError(
                        Reason.REASON_CONFLICT,
                        f"another team's task has the id {quoted(task.id)}. Choose another.",
                        field="id",
                    )
        return own.submit(task, cancel)

    def holding(self, task_id: str) -> Tasks:
        """Those that have the task, or else any, which then answer that there is no such task.

        It is not called gone while a namespace that could have it cannot be read.
        """
        likeliest_first = sorted(self._by_team.items(), key=lambda each: not each[1].saw(task_id))
        denial = None
        for team, tasks in likeliest_first:
            try:
                if len(likeliest_first) == 1 or tasks.has(task_id):
                    bind_team(team)
                    return tasks
            except ClusterError as error:
                if error.reason != Reason.REASON_ACCESS_DENIED:
                    raise
                denial = error
        if denial:
            raise denial
        return likeliest_first[0][1]

    def page(self, request: ListTasksRequest) -> ListTasksResponse:
        """Team after team. A token is the team's name, a colon, and Kubernetes' own token."""
        names = list(self._by_team)
        first, _, token = request.page_token.rpartition(":")
        if first and first not in names:
            raise ClusterError(Reason.REASON_REJECTED, "the page token is unknown. Give none.")
        remaining = names[names.index(first) if first else 0 :]
        while True:
            request.page_token, team = token, remaining.pop(0)
            response = self._by_team[team].page(request)
            if response.next_page_token:
                response.next_page_token = f"{team}:{response.next_page_token}"
            elif remaining:
                response.next_page_token, token = f"{remaining[0]}:", ""
            if response.statuses or not remaining:
                return response

    def watch_all(self, id_prefix: str, cancel: CancelToken) -> Iterator[WatchTasksResponse]:
        """The tasks of a team whose namespace cannot be read come once it can."""
        top_level, *others = feeds = [tasks.feed for tasks in self._by_team.values()]
        top_level.require_list()
        for feed in others:
            with tolerating(Reason.REASON_ACCESS_DENIED):
                feed.require_list()
        return follow_all(feeds, id_prefix, cancel)


def _config_of(config: Config, team: str) -> Config:
    """A team's namespace has no certificate, so its controller presents the top level's."""
    own = teams.config_for(config, team)
    if not teams.is_top_level(config, team):
        top = with_defaults(config).kubernetes
        own.kubernetes.client_tls_secret = f"{top.jobs_namespace}/{top.client_tls_secret}"
    return own
