"""What a request passes before it may touch a task: the browser checks and the login."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache

from prometheus_client import Counter, Histogram
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tesferry_gateway.api.error_responses import error_response
from tesferry_gateway.auth import browsers
from tesferry_gateway.auth.caller import ANONYMOUS, Caller
from tesferry_gateway.auth.login import Login

Operation = Callable[[Request, Caller], Awaitable[Response]]

_REQUESTS = Counter(
    "tesferry_gateway_requests", "Requests that need a login, by status.", ["operation", "status"]
)
_SECONDS = Histogram(
    "tesferry_gateway_request_seconds", "The time that they took to answer.", ["operation"]
)


@dataclass(frozen=True)
class Guard:
    """Without a `login`, everyone is one anonymous caller. Without `any_host`, a request must call
    the gateway by an address or as localhost."""

    login: Login | None
    any_host: bool

    def route(self, path: str, **by_method: Operation) -> Route:
        """A route whose operations get an admitted caller, and may raise any error."""

        async def endpoint(request: Request) -> Response:
            operation = by_method.get(request.method) or by_method["GET"]  # HEAD is a GET.
            began = time.perf_counter()
            try:
                caller = await self.admit(request, request.headers.get("authorization", ""))
                response = await operation(request, caller)
            except Exception as error:
                response = error_response(error)
            response.raw_headers.append((b"cache-control", b"no-store"))
            seconds, requests = _metrics_of(operation.__name__, response.status_code)
            seconds.observe(time.perf_counter() - began)
            requests.inc()
            return response

        return Route(path, endpoint, methods=list(by_method))

    async def admit(
        self, request: Request, authorization: str, *, from_any_site: bool = False
    ) -> Caller:
        if not self.any_host:
            browsers.refuse_host_names(request)
        if not from_any_site:
            browsers.refuse_other_sites(request)
        if self.login is None:
            return ANONYMOUS
        return await self.login.caller(authorization)


@cache  # Finding a metric by its labels costs more than counting does.
def _metrics_of(operation: str, status: int) -> tuple[Histogram, Counter]:
    return _SECONDS.labels(operation), _REQUESTS.labels(operation, status)
