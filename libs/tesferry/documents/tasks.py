"""TES task documents, in and out."""

from typing import Any

import structlog
from google.protobuf.descriptor import Descriptor
from google.protobuf.json_format import MessageToDict

from tesferry.documents.schema import Reader, nearest
from tesferry.errors import quoted
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.task_pb2 import Task

log = structlog.get_logger()

_MOST_UNKNOWN_FIELDS = 100


def parse_task(data: bytes, source: str = "the task", warnings: list[str] | None = None) -> Task:
    """A task from JSON or YAML.

    Unknown fields are skipped, since engines send their own. One that resembles a known field is
    logged and added to `warnings`, since a slip such as `ouputs` would lose data without a sign.
    """
    examined: set[tuple[str, str]] = set()

    def unknown(message: Descriptor, key: str, place: str) -> None:
        if (message.name, key) in examined or len(examined) >= _MOST_UNKNOWN_FIELDS:
            return
        examined.add((message.name, key))
        if meant := nearest(key, message.fields_by_name):
            log.warning("ignoring an unknown task field", field=place, did_you_mean=meant)
            if warnings is not None:
                warnings.append(f"The field {quoted(place)} was ignored. Did you mean {meant}?")

    task = Task()
    reader = Reader(Reason.REASON_INVALID_TASK, lambda field: field.name, unknown)
    reader.read(data, source, task, required=True)
    return task


def task_document(task: Task) -> dict[str, Any]:
    """A task as TES spells it in JSON, with the lists that TES requires even when empty."""
    document = MessageToDict(task, preserving_proto_field_name=True)
    for attempt in document.get("logs", []):
        attempt.setdefault("logs", [])
        attempt.setdefault("outputs", [])
    return document
