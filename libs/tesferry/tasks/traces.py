"""Reading a task's trace."""

from datetime import UTC, datetime
from typing import Any

from tesferry.process.logs import label
from tesferry.v1.events_pb2 import EventKind
from tesferry.v1.planner_pb2 import Phase, TaskTrace
from tesferry.v1.transfer_pb2 import CacheUse

CACHE_HITS = (CacheUse.CACHE_USE_COPIED, CacheUse.CACHE_USE_CLONED, CacheUse.CACHE_USE_BOUND)
LISTED_FILES = 1000


def phase_spans(
    trace: TaskTrace, created: datetime, ended: datetime
) -> list[tuple[Phase.ValueType, datetime, datetime]]:
    """Each phase that a task has reached, from its queueing on, with its start and its end.

    After a republication, publishing counts from that, since the outputs lay idle until then.
    """
    phases = [Phase.PHASE_QUEUED, *(start.phase for start in trace.phases)]
    times = [start.time.ToDatetime(UTC) for start in trace.phases]
    starts = dict(zip(phases, [created, *times], strict=True))
    for event in trace.events:
        if event.kind == EventKind.EVENT_KIND_REPUBLISHED and Phase.PHASE_PUBLISHING in starts:
            starts[Phase.PHASE_PUBLISHING] = event.time.ToDatetime(UTC)
    return [(each, starts[each], end) for each, end in zip(phases, [*times, ended], strict=True)]


def enum_label(enum: Any, value: int) -> str:
    """Empty for no value, and `unknown` for one that a later release added."""
    if value not in enum.values():
        return "unknown"
    return label(enum.Name(value)) if value else ""
