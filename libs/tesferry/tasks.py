"""TES task documents, in and out."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from tesferry.schema import Reader
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.task_pb2 import Task


def parse_task(data: bytes, source: str = "the task") -> Task:
    """A task from JSON or YAML. Unknown fields are skipped, since engines send their own."""
    task = Task()
    Reader(Reason.REASON_INVALID_TASK, lambda field: field.name, lambda *_: None).read(
        data, source, task
    )
    return task


def task_document(task: Task) -> dict[str, Any]:
    """A task as TES spells it in JSON, with the lists that TES requires even when empty."""
    document = MessageToDict(task, preserving_proto_field_name=True)
    for log in document.get("logs", []):
        log.setdefault("logs", [])
        log.setdefault("outputs", [])
    return document
