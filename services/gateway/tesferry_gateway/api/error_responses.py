"""The one translation of errors into HTTP answers."""

import structlog
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from tesferry import InvalidError, TesferryError
from tesferry.process.logs import crash_fields
from tesferry_gateway.tasks.task_queue import QueueFullError

log = structlog.get_logger()

_TRY_AGAIN = {"Retry-After": "5"}


def error_response(error: Exception) -> Response:
    match error:
        case HTTPException():
            return JSONResponse({"message": error.detail}, error.status_code, error.headers)
        case QueueFullError():
            return JSONResponse({"message": str(error)}, 429, _TRY_AGAIN)
        case InvalidError():
            findings = [{"field": each.field, "message": each.message} for each in error.failures]
            return JSONResponse({"message": str(error), "findings": findings}, 400)
        case TesferryError() if error.retryable:
            # A 5xx, which Sprocket retries. The cause names hosts, and the caller may be anyone.
            log.warning("request failed", cause=str(error))
            message = "the gateway cannot use its database, or reach your OIDC issuer. Try again."
            return JSONResponse({"message": message}, 503, _TRY_AGAIN)
        case ClientDisconnect():
            return JSONResponse({"message": "the body was cut short."}, 400)
    log.error("request crashed", **crash_fields(error))
    message = f"the gateway failed with {type(error).__name__}. Its log has the details."
    return JSONResponse({"message": message}, 500)


async def no_such_route(request: Request, error: Exception) -> Response:
    """A 404 before any login, since py-tes finds the prefix by trying each."""
    return JSONResponse({"message": "there is no such route. TES is at /ga4gh/tes/v1."}, 404)


async def wrong_method(request: Request, error: Exception) -> Response:
    return error_response(error)
