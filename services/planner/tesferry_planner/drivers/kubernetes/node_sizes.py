"""Telling a Pod that is larger than every node from one that waits for its turn on one."""

import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from tesferry.errors import ClusterError
from tesferry.tasks.usage import format_bytes
from tesferry.v1.events_pb2 import Wait
from tesferry.v1.failure_pb2 import Reason
from tesferry_kube.api import Api, Object
from tesferry_kube.quantities import amounts_of, parse_quantity

_TIMEOUT = timedelta(hours=1)
_SECONDS_BETWEEN_LISTS = 120
# The reasons of the events by which Cluster Autoscaler and Karpenter say that they add a node.
_SCALING_UP = ("TriggeredScaleUp", "Nominated")
_IN_BYTES = ("memory", "ephemeral-storage")
Amounts = dict[str, Decimal]


class NodeSizes:
    """What each node offers to Pods. Without the right to list nodes, every Pod may fit."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lock = threading.Lock()
        self._sizes: list[Amounts] = []
        self._next_list = 0.0

    def explain(self, wait: Wait, pod: Object, earlier: Wait, *, fresh: bool) -> None:
        """Add to an unscheduled Pod's wait that no node could hold it, if so, and a deadline.

        Only a `fresh` look, which precedes any failure, asks whether an autoscaler is at work.
        """
        if "Insufficient" not in wait.cause:
            return
        needed, sizes = _total(amounts_of(pod)), self._list(fresh=fresh)
        if not sizes or any(not _lacking(needed, size) for size in sizes):
            return
        nearest = min(sizes, key=lambda size: _shortfall(needed, size))
        lacking = _lacking(needed, nearest)
        wait.fits_no_node = True
        wait.cause = (
            f"it is larger than every node: its Pod needs {_told(needed, lacking)}, and the node "
            f"that comes closest offers {_told(nearest, lacking)} ({wait.cause})"
        )
        wait.remedy = "Ask for less, or have the operator add a larger node."
        until = self._api.clock.now() + _TIMEOUT
        if earlier.fits_no_node:
            until = earlier.until.ToDatetime(UTC)
        scale_ups = self._scale_ups(pod) if fresh else []
        wait.until.FromDatetime(max([until, *(time + _TIMEOUT for time in scale_ups)]))

    def _list(self, *, fresh: bool) -> list[Amounts]:
        with self._lock:
            now = self._api.clock.monotonic()
            if fresh or now >= self._next_list:
                try:
                    offers = (each["status"] for each in self._api.all("Node", {}))
                    self._sizes = [_total([each.get("allocatable", {})]) for each in offers]
                except ClusterError as error:
                    if error.reason != Reason.REASON_ACCESS_DENIED:
                        raise
                    self._sizes = []
                self._next_list = now + _SECONDS_BETWEEN_LISTS
            return self._sizes

    def _scale_ups(self, pod: Object) -> list[datetime]:
        events = self._api.all("Event", {}, {"involvedObject.uid": pod["metadata"]["uid"]})
        return [
            datetime.fromisoformat(each.get("lastTimestamp") or each["eventTime"])
            for each in events
            if each.get("reason") in _SCALING_UP
        ]


def _total(quantities: list[Object]) -> Amounts:
    total: Amounts = {}
    for each in quantities:
        for name, text in each.items():
            total[name] = total.get(name, 0) + parse_quantity(text)
    return total


def _lacking(needed: Amounts, size: Amounts) -> list[str]:
    return sorted(name for name, amount in needed.items() if amount > size.get(name, 0))


def _shortfall(needed: Amounts, size: Amounts) -> Decimal:
    return sum((1 - size.get(name, 0) / needed[name] for name in _lacking(needed, size)), Decimal())


def _told(amounts: Amounts, names: list[str]) -> str:
    def told(name: str) -> str:
        amount = float(amounts.get(name, 0))
        return f"{format_bytes(amount)} of {name}" if name in _IN_BYTES else f"{amount:g} {name}"

    return " and ".join(map(told, names))
