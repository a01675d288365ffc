"""DATA: the parts of the taskmaster's JSON that the filer needs."""

import gzip
import hashlib
import json
import os
import zlib

from tesferry import limits
from tesferry.documents.tasks import parse_task
from tesferry.errors import InvalidError, quoted
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.task_pb2 import Task


def read_task(data: str, direction: str) -> Task:
    """A task whose id is a digest of DATA, so that a retried Job finds its earlier temporary files.

    The JSON is no TES task: its `executors` are Job manifests. Nothing unneeded is parsed.
    """
    text = _unzipped(data) if data.endswith(".gz") else os.fsencode(data)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise _unusable("it is not a JSON object. Give the task as JSON text, or a .gz file of it.")
    needed = {"inputs": document.get("inputs")}
    if direction == "outputs":
        resources = document.get("resources")
        parameters = resources.get("backend_parameters") if isinstance(resources, dict) else None
        needed |= {key: document.get(key) for key in ("outputs", "volumes")}
        needed["resources"] = {"backend_parameters": parameters}
    task = parse_task(json.dumps(needed).encode(), "DATA")
    task.id = hashlib.sha256(text).hexdigest()[:16]
    return task


def _unzipped(path: str) -> bytes:
    try:
        with gzip.open(path) as file:
            text = file.read(limits.DOCUMENT_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "it is not a whole gzip file"
        raise _unusable(f"{quoted(path)} cannot be read: {cause}. Check the file.") from None
    if len(text) > limits.DOCUMENT_BYTES:
        raise _unusable(f"it is over {limits.DOCUMENT_BYTES // limits.MIB} MiB. Split the task.")
    return text


def _unusable(problem: str) -> InvalidError:
    return InvalidError(Reason.REASON_INVALID_TASK, problem, field="DATA")
