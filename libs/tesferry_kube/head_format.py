"""A TaskHead in its ConfigMap, written so that other releases lose nothing.

Running tasks keep their worker through an upgrade. That of 0.1.0 rewrites the ConfigMap's `data`
with only the fields that it knows, and keeps the metadata. So later fields are in an annotation.
"""

import json
from copy import deepcopy

from google.protobuf import json_format
from google.protobuf.message import Message

from tesferry.errors import ClusterError, quoted
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.stored_pb2 import TaskHead
from tesferry_kube.api import Object
from tesferry_kube.templates import merged

_KEY = "head.json"
_ANNOTATION = "tesferry/head"
# The highest field numbers that 0.1.0 knows.
_LAST_HEAD_FIELD = 13
_LAST_STATUS_FIELD = 9


def read(config_map: Object) -> TaskHead:
    """Raises ClusterError for a version that this release does not know."""
    try:
        head = _parse(merged(*_documents(config_map)))
    except (json_format.ParseError, ValueError, AttributeError):
        head = TaskHead()
    if head.version != _version(head):
        raise ClusterError(
            Reason.REASON_UNSUPPORTED_VERSION,
            f"ConfigMap {quoted(config_map['metadata']['name'])} is version {head.version}, "
            "in a form that this release does not read. Use the release that submitted its task.",
        )
    return head


def write(head: TaskHead, config_map: Object) -> Object:
    """A copy of the ConfigMap with this head, and with all that a later release put in it."""
    original, later = deepcopy(head), deepcopy(head)
    original.version = _version(head)
    _divide(original.status, later.status, _LAST_STATUS_FIELD)
    _divide(original, later, _LAST_HEAD_FIELD)
    data, annotation = (
        json.dumps(_patched(stored, _as_json(_parse(stored)), _as_json(part)))
        for stored, part in zip(_documents(config_map), (original, later), strict=True)
    )
    return merged(
        config_map, {"metadata": {"annotations": {_ANNOTATION: annotation}}, "data": {_KEY: data}}
    )


def _version(head: TaskHead) -> int:
    return 2 if head.single_pod or head.needs_job else 1


def _documents(config_map: Object) -> tuple[Object, Object]:
    return (
        json.loads(config_map.get("data", {}).get(_KEY, "{}")),
        json.loads(config_map["metadata"].get("annotations", {}).get(_ANNOTATION, "{}")),
    )


def _divide(original: Message, later: Message, last_original_field: int) -> None:
    """Of two equal messages, leave each field but `status` in only one."""
    for field, _ in original.ListFields():
        if field.name != "status":
            (later if field.number <= last_original_field else original).ClearField(field.name)


def _patched(stored: Object, known: Object, wanted: Object) -> Object:
    """`stored`, of which this release reads `known`, changed so that it reads `wanted`."""
    result = {key: value for key, value in stored.items() if key in wanted or key not in known}
    for key, value in wanted.items():
        if isinstance(value, dict) and key in stored:
            result[key] = _patched(stored[key], known.get(key, {}), value)
        elif isinstance(value, list) and key in known:
            result[key] = _patched_list(stored[key], known[key], value)
        elif value != known.get(key):
            result[key] = value
    return result


def _patched_list(stored: list[object], known: list[object], wanted: list[object]) -> list[object]:
    """An item that has not changed stays as it was stored."""
    if len(stored) != len(known):  # An unknown value of an enum was left out.
        return stored if known == wanted else wanted
    kept = [s if k == w else w for s, k, w in zip(stored, known, wanted, strict=False)]
    return kept + wanted[len(kept) :]


def _parse(document: Object) -> TaskHead:
    return json_format.ParseDict(document, TaskHead(), ignore_unknown_fields=True)


def _as_json(head: TaskHead) -> Object:
    return json_format.MessageToDict(head)
