"""Changes to an answer for a client that would misread the exact one. No other client gets them."""

from starlette.requests import Request

from tesferry_gateway.api.views import Document

_LARGEST_INT32 = 2**31 - 1


def adapt_task(request: Request, task: Document) -> Document:
    if task["state"] == "CANCELING" and _is_tes_1_0_client(request):
        # py-tes 0.4 (Snakemake, Toil) raises on this state, and Pulsar takes it for a failure.
        task["state"] = "RUNNING"
    if task["state"] == "QUEUED" and _is_pulsar(request, task):
        # Pulsar has no entry for QUEUED, and takes a state without one for a failure.
        task["state"] = "INITIALIZING"
    if "logs" in task and _is_cromwell(request):
        # Cromwell reads a size as 32 bits. It does not use it, and accepts an entry without one.
        for attempt in task["logs"]:
            for output in attempt["outputs"]:
                if int(output["size_bytes"]) > _LARGEST_INT32:
                    del output["size_bytes"]
    return task


def needs_older_service_info(request: Request) -> bool:
    """For /tasks/service-info, which Toil reads through py-tes 0.4."""
    return _uses_python_requests(request) or _uses_short_prefix(request)


def older_service_info(info: Document) -> Document:
    """py-tes 0.4 raises on any field but these."""
    return {"name": info["name"], "doc": info["description"], "storage": info["storage"]}


def _is_tes_1_0_client(request: Request) -> bool:
    """py-tes 0.4 and Pulsar add /v1 to the URL that they are given. py-tes 1.1 adds more."""
    return _uses_python_requests(request) and _uses_short_prefix(request)


def _is_pulsar(request: Request, task: Document) -> bool:
    """Its requests look like py-tes's, but it polls the FULL view of tasks that it names so."""
    return task.get("name", "").startswith("pulsar-") and _uses_python_requests(request)


def _is_cromwell(request: Request) -> bool:
    return request.headers.get("user-agent", "").startswith("akka-http/")


def _uses_python_requests(request: Request) -> bool:
    return request.headers.get("user-agent", "").startswith("python-requests/")


def _uses_short_prefix(request: Request) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/v1/")
