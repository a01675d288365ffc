"""TES 1.1 over HTTP, in four calls: submit, get, list_tasks and cancel.

A `Client` has them for tasks on Kubernetes, and `LocalTasks` for tasks on this machine.
"""

import secrets
import time
from collections.abc import Iterator
from importlib.metadata import version
from itertools import islice, zip_longest
from typing import Any

from flask import Blueprint, Flask, abort, request
from werkzeug.exceptions import HTTPException

from examples.frontend.local import LocalTasks
from tesferry import Client, TesferryError, parse_task, task_document
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.task_pb2 import State, Task

Document = dict[str, Any]

SERVICE_INFO = {
    "id": "tesferry.example",
    "name": "tesferry's example TES server",
    "type": {"group": "org.ga4gh", "artifact": "tes", "version": "1.1.0"},
    "organization": {"name": "Example", "url": "https://example.org"},
    "version": version("tesferry"),
    "tesResources_backend_parameters": ["missing_outputs"],
}
STATUSES = {
    Reason.REASON_INVALID_TASK: 400,
    Reason.REASON_LIMIT_EXCEEDED: 400,
    Reason.REASON_NOT_FOUND: 404,
    Reason.REASON_UNAVAILABLE: 503,
}


def create_app(tasks: Client | LocalTasks) -> Flask:
    tes = Blueprint("tes", __name__)

    @tes.get("/service-info")
    def service_info() -> Document:
        return SERVICE_INFO

    @tes.post("/tasks")
    def create_task() -> Document:
        if not request.is_json:  # A web page cannot send this type to another site unasked.
            abort(415, "Send the task as application/json.")
        task = parse_task(request.data)
        task.id = f"task-{time.time_ns():x}-{secrets.token_hex(2)}"  # Ids sort by age.
        return {"id": tasks.submit(task).task_id}

    @tes.get("/tasks/<task_id>")
    def get_task(task_id: str) -> Document:
        return in_view(tasks.get(task_id), chosen_view())

    @tes.post("/tasks/<task_id>:cancel")
    def cancel_task(task_id: str) -> Document:
        tasks.cancel(task_id)
        return {}

    @tes.get("/tasks")
    def list_tasks() -> Document:
        view = chosen_view()
        size = request.args.get("page_size", 0, type=int) if "page_size" in request.args else 256
        if not 0 < size < 2048:
            abort(400, "page_size must be from 1 to 2047.")
        found = list(islice(matching(tasks, view), size + 1))
        token = {"next_page_token": found[size - 1].id} if len(found) > size else {}
        return {"tasks": [in_view(task, view) for task in found[:size]], **token}

    app = Flask(__name__)
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=64 << 20)
    app.register_blueprint(tes, url_prefix="/ga4gh/tes/v1")
    app.register_blueprint(tes, url_prefix="/v1", name="old")  # Where Snakemake's py-tes looks.

    @app.errorhandler(TesferryError)
    def refused(error: TesferryError) -> tuple[Document, int]:
        status = STATUSES.get(error.reason, 500)
        # What a submit does not find is a claim, which is the operator's fault.
        is_claim = status == 404 and request.path.endswith("/tasks")
        return {"message": str(error)}, 500 if is_claim else status

    @app.errorhandler(HTTPException)
    def malformed(error: HTTPException) -> tuple[Document, int]:
        return {"message": error.description}, error.code or 500

    return app


def chosen_view() -> str:
    view = request.args.get("view", "MINIMAL")
    if view not in ("MINIMAL", "BASIC", "FULL"):
        abort(400, "view must be MINIMAL, BASIC or FULL.")
    return view


def in_view(task: Task, view: str) -> Document:
    if view == "MINIMAL":
        return {"id": task.id, "state": State.Name(task.state)}
    if view == "BASIC":
        for source in task.inputs:
            source.ClearField("content")
        for attempt in task.logs:
            attempt.ClearField("system_logs")
            for log in attempt.logs:
                log.stdout = log.stderr = ""
    return task_document(task)


def matching(tasks: Client | LocalTasks, view: str) -> Iterator[Task]:
    """The tasks that the query asks for, oldest first. A whole task is read only if needed."""
    query = request.args
    name, state = query.get("name_prefix", ""), query.get("state")
    tags = list(zip_longest(query.getlist("tag_key"), query.getlist("tag_value"), fillvalue=""))
    if state and state not in State.keys():  # noqa: SIM118 (not a dict)
        abort(400, f"state must be one of {', '.join(State.keys())}.")
    for status in sorted(tasks.list_tasks(), key=lambda status: status.task_id):
        if status.task_id <= query.get("page_token", ""):
            continue
        if state and State.Name(status.state) != state:
            continue
        if view == "MINIMAL" and not (name or tags):
            yield Task(id=status.task_id, state=status.state)
            continue
        try:
            task = tasks.get(status.task_id)
        except TesferryError as error:
            if error.reason == Reason.REASON_NOT_FOUND:  # It was released meanwhile.
                continue
            raise
        has_tags = all(key in task.tags and value in ("", task.tags[key]) for key, value in tags)
        if task.name.startswith(name) and has_tags:
            yield task
