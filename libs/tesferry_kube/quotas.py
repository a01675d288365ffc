"""The amounts in a quota's refusal, and whether they leave any hope of room."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

_EXCEEDED = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: \S+, limited: (\S+)")
# A limit of zero on one of these pauses a namespace, and says nothing about one task.
_OBJECT_COUNT = re.compile(r"count/.*|pods|secrets|configmaps|(.*/)?persistentvolumeclaims")


@dataclass(frozen=True, slots=True)
class ExceededQuota:
    """Kubernetes lists only the resources that the quota has too little of."""

    name: str
    requested: dict[str, str]
    limited: dict[str, str]

    @classmethod
    def in_message(cls, message: str) -> Self | None:
        if not (found := _EXCEEDED.search(message)):
            return None
        requested, limited = (dict(re.findall(r"([^,=]+)=([^,]+)", found[n])) for n in (2, 3))
        return cls(found[1], requested, limited)

    def never_fits(self, beside: dict[str, Any] | None = None) -> bool:
        """Whether the object is too large even for an empty quota, or with only that Pod in it."""
        for resource in self.requested.keys() & self.limited.keys():
            limit = _quantity(self.limited[resource])
            is_paused = not limit and _OBJECT_COUNT.fullmatch(resource)
            taken = _least_usage(beside, resource) if beside else 0
            if not is_paused and _quantity(self.requested[resource]) + taken > limit:
                return True
        return False


def _least_usage(pod: dict[str, Any], resource: str) -> Decimal:
    """What a running Pod takes of a quota. Its overhead and init containers can only add to it."""
    if resource in ("pods", "count/pods"):
        return Decimal(1)
    section = "limits" if resource.startswith("limits.") else "requests"
    name, spec = resource.removeprefix(f"{section}."), pod["spec"]
    sidecars = [c for c in spec.get("initContainers", []) if c.get("restartPolicy") == "Always"]
    amounts = [c.get("resources", {}).get(section, {}) for c in (*spec["containers"], *sidecars)]
    return sum((_quantity(each.get(name, "0")) for each in amounts), Decimal(0))


def _quantity(text: str) -> Decimal:
    import kubernetes.utils  # Slow to import.

    utils: Any = kubernetes.utils
    return Decimal(utils.parse_quantity(text))
