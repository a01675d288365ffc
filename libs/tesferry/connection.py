"""The client's side of gRPC: channels, credentials, and calls that are repeated when they break."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc
import structlog
import tenacity

from tesferry import status
from tesferry.errors import ServiceError, TesferryError
from tesferry.v1.failure_pb2 import Reason

T = TypeVar("T")
log = structlog.get_logger()

_OPTIONS = (
    ("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)


@dataclass(frozen=True)
class Credentials:
    """How a client trusts a service and proves itself. Certificates and keys are PEM.

    With `ca` or `certificate`, TCP connections use TLS. Unix sockets never do. `server_name` is
    the name to expect in the service's certificate, when the address is not it.
    """

    ca: bytes = b""
    certificate: bytes = b""
    key: bytes = field(default=b"", repr=False)
    token: str = field(default="", repr=False)
    server_name: str = ""


class Connection:
    """A channel to one service."""

    def __init__(self, address: str, credentials: Credentials, patience: float) -> None:
        self._address = address
        self._patience = patience
        self._closed = threading.Event()
        self._heard = time.monotonic()
        token = credentials.token
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        if address.startswith("unix:") or not (credentials.ca or credentials.certificate):
            self.channel = grpc.insecure_channel(address, _OPTIONS)
            return
        tls = grpc.ssl_channel_credentials(
            credentials.ca or None, credentials.key or None, credentials.certificate or None
        )
        name = credentials.server_name
        rename = (("grpc.ssl_target_name_override", name),) if name else ()
        self.channel = grpc.secure_channel(address, tls, _OPTIONS + rename)

    def close(self) -> None:
        """Cancel the calls in flight. Any thread may call this."""
        self._closed.set()
        self.channel.close()

    def repeat(self, attempt: Callable[[], T]) -> T:
        """Run `attempt` until it gets through, or the service has been silent for too long."""
        began = time.monotonic()
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_outage),
            wait=tenacity.wait_random_exponential(0.2, max=2),
            stop=lambda _: time.monotonic() - max(began, self._heard) >= self._patience,
            sleep=self._closed.wait,  # type: ignore[arg-type]
            before_sleep=lambda _: log.info("repeating a call", address=self._address),
            reraise=True,
        )(attempt)

    def unary(self, method: Callable[..., T], request: object) -> T:
        with self._translated():
            return method(request, metadata=self._metadata)

    def stream(self, method: Callable[..., Iterator[T]], request: object) -> Iterator[T]:
        """The responses of a call, which is cancelled if the caller stops reading."""
        with self._translated():
            call: Any = method(request, metadata=self._metadata)
            try:
                for response in call:
                    self._heard = time.monotonic()
                    yield response
            finally:
                call.cancel()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, ValueError) as error:  # A closed channel raises ValueError.
            if self._closed.is_set():
                raise ServiceError(Reason.REASON_CANCELED, "the client was closed.") from None
            if isinstance(error, ValueError):
                raise
            raise status.from_rpc_error(error, self._address) from None


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, TesferryError) and error.reason == Reason.REASON_UNAVAILABLE
