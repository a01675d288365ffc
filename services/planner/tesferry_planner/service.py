"""The Planner gRPC service."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import grpc
import structlog

from tesferry import teams
from tesferry.errors import InvalidError
from tesferry.process.cancellation import CancelToken
from tesferry.process.logs import bind_team
from tesferry.rpc import parts
from tesferry.v1 import planner_pb2_grpc
from tesferry.v1.config_pb2 import Config
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import StoragePlan
from tesferry.v1.planner_pb2 import (
    CancelTaskRequest,
    CancelTaskResponse,
    GetTaskRequest,
    GetTaskResponse,
    ListTasksRequest,
    ListTasksResponse,
    PlanRequest,
    PlanResponse,
    PlanTeamTaskRequest,
    PlanTeamTaskResponse,
    ReleaseTaskRequest,
    ReleaseTaskResponse,
    RepublishTaskRequest,
    RepublishTaskResponse,
    SubmitTaskRequest,
    SubmitTaskResponse,
    SubmitTeamTaskRequest,
    SubmitTeamTaskResponse,
    WatchTaskRequest,
    WatchTaskResponse,
    WatchTasksRequest,
    WatchTasksResponse,
)
from tesferry_planner import metrics
from tesferry_planner.planning.plan import check_every_team, plan_task

if TYPE_CHECKING:
    from tesferry_planner.controller.namespaces import Namespaces
    from tesferry_planner.controller.submitted_tasks import Tasks

log = structlog.get_logger()


class PlannerService(planner_pb2_grpc.PlannerServicer):
    """A config that no task could be planned under raises InvalidError here, at start-up."""

    name = "tesferry.v1.Planner"

    def __init__(self, config: Config) -> None:
        for warning in check_every_team(config):
            log.warning("a mounted route is unused", cause=warning)
        self._config = config

    def add_to(self, server: grpc.Server) -> None:
        planner_pb2_grpc.add_PlannerServicer_to_server(self, server)

    def start_sweeping(self) -> None:
        """Run the controllers: for a planner that stays up, not one embedded in a command."""
        self._namespaces.start_controllers()

    def close(self) -> None:
        if "_namespaces" in vars(self):
            self._namespaces.close()

    @cached_property
    def _namespaces(self) -> "Namespaces":
        # Planning alone never pays for this import.
        from tesferry_planner.controller.namespaces import Namespaces

        return Namespaces(self._config)

    def _holding(self, task_id: str) -> "Tasks":
        return self._namespaces.holding(_bound(task_id))

    def Plan(
        self, request_iterator: Iterator[PlanRequest], context: grpc.ServicerContext
    ) -> Iterator[PlanResponse]:
        request = parts.merge(request_iterator)
        yield from parts.split(PlanResponse(plan=self._plan(request, teams.DEFAULT)))

    def PlanTeamTask(
        self, request_iterator: Iterator[PlanTeamTaskRequest], context: grpc.ServicerContext
    ) -> Iterator[PlanTeamTaskResponse]:
        request = parts.merge(request_iterator)
        yield from parts.split(PlanTeamTaskResponse(plan=self._plan(request, _team(request))))

    def _plan(self, request: PlanRequest | PlanTeamTaskRequest, team: str) -> StoragePlan:
        _bound(request.task.id)
        config = teams.config_for(self._config, team)
        bind_team(team)
        try:
            with metrics.PLAN_SECONDS.time():
                plan = plan_task(request.task, config, can_bind=request.can_bind)
        except InvalidError:
            metrics.PLANS.labels("refused").inc()
            raise
        metrics.PLANS.labels("planned").inc()
        log.info("planned", inputs=len(plan.inputs), outputs=len(plan.outputs))
        return plan

    def SubmitTask(
        self, request_iterator: Iterator[SubmitTaskRequest], context: grpc.ServicerContext
    ) -> SubmitTaskResponse:
        task = parts.merge(request_iterator).task
        _bound(task.id)
        status = self._namespaces.submit(task, teams.DEFAULT, _cancel_of(context))
        return SubmitTaskResponse(status=status)

    def SubmitTeamTask(
        self, request_iterator: Iterator[SubmitTeamTaskRequest], context: grpc.ServicerContext
    ) -> SubmitTeamTaskResponse:
        request = parts.merge(request_iterator)
        _bound(request.task.id)
        status = self._namespaces.submit(request.task, _team(request), _cancel_of(context))
        return SubmitTeamTaskResponse(status=status)

    def ListTasks(
        self, request: ListTasksRequest, context: grpc.ServicerContext
    ) -> ListTasksResponse:
        return self._namespaces.page(request)

    def GetTask(
        self, request: GetTaskRequest, context: grpc.ServicerContext
    ) -> Iterator[GetTaskResponse]:
        yield from parts.split(self._holding(request.task_id).get(request, _cancel_of(context)))

    def WatchTask(
        self, request: WatchTaskRequest, context: grpc.ServicerContext
    ) -> Iterator[WatchTaskResponse]:
        for status in self._holding(request.task_id).watch(request.task_id, _cancel_of(context)):
            yield WatchTaskResponse(status=status)

    def WatchTasks(
        self, request: WatchTasksRequest, context: grpc.ServicerContext
    ) -> Iterator[WatchTasksResponse]:
        yield from self._namespaces.watch_all(request.id_prefix, _cancel_of(context))

    def CancelTask(
        self, request: CancelTaskRequest, context: grpc.ServicerContext
    ) -> CancelTaskResponse:
        return CancelTaskResponse(status=self._holding(request.task_id).cancel(request.task_id))

    def RepublishTask(
        self, request: RepublishTaskRequest, context: grpc.ServicerContext
    ) -> RepublishTaskResponse:
        return RepublishTaskResponse(
            status=self._holding(request.task_id).republish(request.task_id)
        )

    def ReleaseTask(
        self, request: ReleaseTaskRequest, context: grpc.ServicerContext
    ) -> ReleaseTaskResponse:
        self._holding(request.task_id).release(request.task_id, _cancel_of(context))
        return ReleaseTaskResponse()


def _bound(task_id: str) -> str:
    """The id, which every later log line of this call carries."""
    structlog.contextvars.bind_contextvars(task_id=task_id)
    return task_id


def _team(request: PlanTeamTaskRequest | SubmitTeamTaskRequest) -> str:
    """A caller that forgot the field must not get the operator's keys."""
    if not request.team:
        raise InvalidError(
            Reason.REASON_INVALID_REQUEST, "is missing. Name a team, or `default`.", field="team"
        )
    return request.team


def _cancel_of(context: grpc.ServicerContext) -> CancelToken:
    """A token that is canceled when the call ends."""
    cancel = CancelToken()
    if not context.add_callback(cancel.cancel):
        cancel.cancel()
    return cancel
