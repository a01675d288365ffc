"""The Transfer servicer."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import grpc
import structlog

from tesferry.files.rooted import Root
from tesferry.rpc import parts
from tesferry.v1 import transfer_pb2_grpc
from tesferry.v1.config_pb2 import Config
from tesferry.v1.transfer_pb2 import (
    PublishOutputsRequest,
    PublishOutputsResponse,
    RemoveWorkspaceRequest,
    RemoveWorkspaceResponse,
    StageInputsRequest,
    StageInputsResponse,
)
from tesferry_transfer.engine import TransferEngine
from tesferry_transfer.scheduling.call import Call


class TransferService(transfer_pb2_grpc.TransferServicer):
    name = "tesferry.v1.Transfer"

    def __init__(self, config: Config, *, on_network: bool = False) -> None:
        self._engine = TransferEngine(config, on_network=on_network)

    def add_to(self, server: grpc.Server) -> None:
        transfer_pb2_grpc.add_TransferServicer_to_server(self, server)

    def close(self) -> None:
        self._engine.close()

    def StageInputs(
        self, request_iterator: Iterator[StageInputsRequest], context: grpc.ServicerContext
    ) -> Iterator[StageInputsResponse]:
        request = parts.merge(request_iterator)
        with self._call(request, context, create=True) as (call, workspace):
            yield from self._engine.stage(request.plan, workspace, call)

    def PublishOutputs(
        self, request_iterator: Iterator[PublishOutputsRequest], context: grpc.ServicerContext
    ) -> Iterator[PublishOutputsResponse]:
        request = parts.merge(request_iterator)
        with self._call(request, context, create=False) as (call, workspace):
            yield from self._engine.publish(
                request.plan, workspace, call, executor_failed=request.executor_failed
            )

    def RemoveWorkspace(
        self, request: RemoveWorkspaceRequest, context: grpc.ServicerContext
    ) -> RemoveWorkspaceResponse:
        structlog.contextvars.bind_contextvars(task_id=request.task_id)
        self._engine.directories.remove_workspace(request.workspace)
        return RemoveWorkspaceResponse()

    @contextmanager
    def _call(
        self,
        request: StageInputsRequest | PublishOutputsRequest,
        context: grpc.ServicerContext,
        *,
        create: bool,
    ) -> Iterator[tuple[Call, Root]]:
        structlog.contextvars.bind_contextvars(task_id=request.plan.task_id)
        with (
            closing(self._engine.begin(request.plan, request.workspace)) as call,
            self._engine.directories.open_workspace(request.workspace, create=create) as workspace,
        ):
            if not context.add_callback(call.cancel.cancel):
                call.cancel.cancel()
            yield call, workspace
