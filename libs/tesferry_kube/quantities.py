"""How much of each resource a Pod asks for."""

from decimal import Decimal
from typing import Any


def amounts_of(pod: dict[str, Any], section: str = "requests") -> list[dict[str, str]]:
    """The `requests` or the `limits` of each of the containers that run together."""
    spec = pod.get("spec", {})
    sidecars = (each for each in spec.get("initContainers", []) if each.get("restartPolicy"))
    running = (*sidecars, *spec.get("containers", []))
    return [each.get("resources", {}).get(section, {}) for each in running]


def parse_quantity(text: str) -> Decimal:
    import kubernetes.utils  # Slow to import.

    utils: Any = kubernetes.utils
    return Decimal(utils.parse_quantity(text))
