"""The Planner gRPC service."""

from collections.abc import Iterator

import grpc
import structlog

from tesferry import limits, parts
from tesferry.errors import InvalidError
from tesferry.v1 import planner_pb2_grpc
from tesferry.v1.config_pb2 import Config
from tesferry.v1.planner_pb2 import PlanRequest, PlanResponse
from tesferry_planner import metrics
from tesferry_planner.planning import check_config, plan_task

log = structlog.get_logger()


class PlannerService(planner_pb2_grpc.PlannerServicer):
    """A config that no task could be planned under raises InvalidError here, at start-up."""

    name = "tesferry.v1.Planner"

    def __init__(self, config: Config) -> None:
        for warning in check_config(config).warnings:
            log.warning("a mounted route is unused", cause=warning)
        self._config = config

    def add_to(self, server: grpc.Server) -> None:
        planner_pb2_grpc.add_PlannerServicer_to_server(self, server)

    def close(self) -> None:
        """Planning holds no thread or connection."""

    def Plan(
        self, request_iterator: Iterator[PlanRequest], context: grpc.ServicerContext
    ) -> Iterator[PlanResponse]:
        request = parts.merge(request_iterator)
        structlog.contextvars.bind_contextvars(task_id=request.task.id[: limits.TASK_ID_CHARS])
        try:
            with metrics.PLAN_SECONDS.time():
                plan = plan_task(request.task, self._config, can_bind=request.can_bind)
        except InvalidError:
            metrics.PLANS.labels("refused").inc()
            raise
        metrics.PLANS.labels("planned").inc()
        log.info("planned", inputs=len(plan.inputs), outputs=len(plan.outputs))
        yield from parts.split(PlanResponse(plan=plan))
