"""The Lease that says which planner runs a namespace's controller."""

import secrets
import socket
from datetime import UTC, datetime, timedelta

from tesferry_kube.api import Api, Object
from tesferry_kube.pods import age

NAME = "tesferry-controller"
DURATION = timedelta(seconds=15)


class Lease:
    """It only saves repeated work. With clocks far apart two planners may hold it, to no harm."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._identity = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._held: Object | None = None

    def acquire(self) -> bool:
        """Take it or renew it, unless another planner holds it."""
        found = self._held or self._api.get("Lease", NAME)
        self._held = None
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": DURATION.seconds,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        if not found:
            kind = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
            self._held = self._api.create(kind | {"metadata": {"name": NAME}, "spec": spec})
        elif _holder(found) in ("", self._identity):
            self._held = self._api.replace(found | {"spec": spec})
        return self._held is not None

    def release(self) -> None:
        if self._held:
            self._api.replace(self._held | {"spec": {}})

    def is_taken(self) -> bool:
        found = self._api.get("Lease", NAME)
        return bool(found and _holder(found))


def _holder(lease: Object) -> str:
    spec = lease.get("spec", {})
    is_current = "renewTime" in spec and age(spec["renewTime"]) < DURATION
    return str(spec.get("holderIdentity", "")) if is_current else ""
