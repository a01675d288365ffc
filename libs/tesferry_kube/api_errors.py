"""The API server's refusals as errors, and whether waiting can help.

Admission answers 403 to everything, so only its text tells a full quota from a broken rule.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from http import HTTPStatus
from typing import Any, Self

import urllib3

from tesferry.errors import ClusterError
from tesferry.v1.failure_pb2 import Reason
from tesferry_kube.quantities import amounts_of, parse_quantity

_EXCEEDED = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: \S+, limited: (\S+)")
# A limit of zero on one of these pauses a namespace, and says nothing about one task.
_OBJECT_COUNT = re.compile(r"count/.*|pods|secrets|configmaps|(.*/)?persistentvolumeclaims")
_LONGEST_RETRY_AFTER = 30
_REASONS: dict[int, Reason.ValueType] = {
    HTTPStatus.UNAUTHORIZED: Reason.REASON_ACCESS_DENIED,
    HTTPStatus.FORBIDDEN: Reason.REASON_ACCESS_DENIED,
    HTTPStatus.NOT_FOUND: Reason.REASON_NOT_FOUND,
    HTTPStatus.CONFLICT: Reason.REASON_CONFLICT,
}
_REMEDIES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "Renew the kubeconfig's credentials, or the Pod's token.",
    HTTPStatus.FORBIDDEN: "Check the namespace's roles, quotas and Pod security level.",
}
_NOT_COUNTED_YET = "status unknown for quota"
# By a webhook, or a ValidatingAdmissionPolicy.
_DENIED = r"denied (the )?request"
_MALFORMED = r"strict decoding error|cannot be handled as|is invalid"
_PERMANENT = re.compile(
    rf"{_DENIED}|{_MALFORMED}|failed quota|insufficient quota to match|violates PodSecurity"
    r"|(maximum|minimum) \S+ usage per|max limit to request ratio"  # A LimitRange.
)
# Refusals that nothing in a task can cause, and what the operator does about each.
_OPERATORS_RULES = {
    "strict decoding error": "Correct that key in the config's templates.",
    "violates PodSecurity": "Lower the namespace's pod-security.kubernetes.io/enforce label. Or, "
    "for `restricted` set Kubernetes.RunAsUser, and for a hostPath set Transfer.Cache.Claim.",
    "any security context constraint": "Set Kubernetes.RunAsUser to the first id in the "
    "namespace's annotation openshift.io/sa.scc.uid-range.",
    "failed quota": "Give the namespace a LimitRange with defaults for those resources.",
    "insufficient quota to match": "Give the namespace a quota for that scope.",
    "error looking up service account": "Create that service account.",
    "no PriorityClass with name": "Create that PriorityClass.",
    "pod rejected: RuntimeClass": "Create that RuntimeClass.",
}
_STORAGE_QUOTA = re.compile(r"(.*/)?(requests\.storage|persistentvolumeclaims)")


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
            limit = parse_quantity(self.limited[resource])
            is_paused = not limit and _OBJECT_COUNT.fullmatch(resource)
            taken = _least_usage(beside, resource) if beside else 0
            if not is_paused and parse_quantity(self.requested[resource]) + taken > limit:
                return True
        return False


def _least_usage(pod: dict[str, Any], resource: str) -> Decimal:
    """What a running Pod takes of a quota. Its overhead and init containers can only add to it."""
    if resource in ("pods", "count/pods"):
        return Decimal(1)
    section = "limits" if resource.startswith("limits.") else "requests"
    name, amounts = resource.removeprefix(f"{section}."), amounts_of(pod, section)
    return sum((parse_quantity(each.get(name, "0")) for each in amounts), Decimal(0))


class QuotaError(ClusterError):
    """A quota has no room for an object now, and may have later."""

    def __init__(self, cause: str) -> None:
        super().__init__(Reason.REASON_NO_SPACE, cause, retryable=True)


class ExpiredError(ClusterError):
    """The API server no longer has the version that a watch or a page was to start at."""


def error_of_response(method: str, kind: str, response: urllib3.BaseHTTPResponse) -> ClusterError:
    try:
        status = dict(json.loads(response.data))
    except (ValueError, TypeError):  # A proxy answered.
        status = {}
    status = {"message": response.reason} | status | {"code": response.status}
    if method == "POST" and status.get("reason") == "Conflict":
        # Not AlreadyExists: admission lost a race with other creations to update a quota's usage.
        status["code"] = HTTPStatus.SERVICE_UNAVAILABLE
    error, seconds = error_of(kind, status), response.headers.get("Retry-After", "")
    if error.reason == Reason.REASON_UNAVAILABLE and seconds.isdecimal():
        error.retry_after = min(int(seconds), _LONGEST_RETRY_AFTER)
    return error


def error_of(kind: str, status: Mapping[str, Any]) -> ClusterError:
    """From a Kubernetes Status object."""
    code, cause = status.get("code", 0), str(status.get("message", ""))
    remedy = _REMEDIES.get(code, "")
    message = f"Kubernetes refused a {kind}: {cause}{'.' if remedy else ''}"
    if code == HTTPStatus.FORBIDDEN and is_quota_wait(cause):
        return QuotaError(without_name(cause))
    if code == HTTPStatus.GONE or "Too large resource version" in cause:
        return ExpiredError(Reason.REASON_REJECTED, message)
    if code == HTTPStatus.TOO_MANY_REQUESTS or not 400 <= code < 500:
        return ClusterError(Reason.REASON_UNAVAILABLE, message)
    return ClusterError(_REASONS.get(code, Reason.REASON_REJECTED), message, remedy=remedy)


def is_quota_wait(message: str) -> bool:
    """Whether the object will be admitted once others have left a quota."""
    exceeded = ExceededQuota.in_message(message)
    return not exceeded.never_fits() if exceeded else _NOT_COUNTED_YET in message


def is_permanent(message: str) -> bool:
    """Whether the object will never be admitted, unless the operator changes a rule."""
    exceeded = ExceededQuota.in_message(message)
    return exceeded.never_fits() if exceeded else bool(_PERMANENT.search(message))


def is_storage_quota(message: str) -> bool:
    """Whether deleting other claims would make room."""
    exceeded = ExceededQuota.in_message(message)
    return bool(exceeded and any(map(_STORAGE_QUOTA.fullmatch, exceeded.requested)))


def is_malformed(message: str) -> bool:
    """Whether the object has a key or a value that Kubernetes accepts in no namespace."""
    return bool(re.search(_MALFORMED, message)) and not may_concern_caller(message)


def may_concern_caller(message: str) -> bool:
    """Whether RBAC or a policy refused, either of which may admit the object from someone else."""
    return bool(re.search(rf"{_DENIED}|is forbidden: (User .* )?cannot ", message))


def breaks_operators_rule(message: str) -> bool:
    return any(words in message for words in _OPERATORS_RULES)


def operators_remedy(message: str) -> str:
    """For a refusal that is known not to be a task's fault."""
    remedies = (remedy for words, remedy in _OPERATORS_RULES.items() if words in message)
    if is_storage_quota(message):
        return "Raise that quota, or lower Kubernetes.DefaultDiskGb."
    return next(remedies, "Correct the config's templates, or change that rule of the cluster.")


def without_name(message: str) -> str:
    """The cause alone. The name of a Job's Pod differs at each try."""
    return message.rpartition("is forbidden: ")[2]
