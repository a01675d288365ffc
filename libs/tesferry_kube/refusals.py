"""Why admission refused an object, and whether waiting can help. Only its text tells."""

import re
from typing import Any

_EXCEEDED = re.compile(r"exceeded quota: \S+, requested: (\S+), used: \S+, limited: (\S+)")
_NOT_COUNTED_YET = "status unknown for quota"
# A limit of zero on one of these pauses a namespace, and says nothing about one task.
_OBJECT_COUNT = re.compile(r"count/.*|pods|secrets|configmaps|(.*/)?persistentvolumeclaims")
_PERMANENT = re.compile(
    r"failed quota|insufficient quota to match|violates PodSecurity|is invalid"
    r"|denied (the )?request"  # A webhook, or a ValidatingAdmissionPolicy.
    r"|(maximum|minimum) \S+ usage per|max limit to request ratio"  # A LimitRange.
)


def is_quota_wait(message: str) -> bool:
    """Whether the object will be admitted once others have left a quota."""
    return _NOT_COUNTED_YET in message or bool(
        _EXCEEDED.search(message) and not _exceeds_whole_quota(message)
    )


def is_permanent(message: str) -> bool:
    """Whether the object will never be admitted, unless the operator changes a rule."""
    return bool(_PERMANENT.search(message)) or _exceeds_whole_quota(message)


def without_name(message: str) -> str:
    """The cause alone. The name of a Job's Pod differs at each try."""
    return message.rpartition("is forbidden: ")[2]


def _exceeds_whole_quota(message: str) -> bool:
    if not (found := _EXCEEDED.search(message)):
        return False
    import kubernetes.utils  # Slow to import.

    utils: Any = kubernetes.utils
    requested, limited = (dict(re.findall(r"([^,=]+)=([^,]+)", part)) for part in found.groups())
    return any(
        utils.parse_quantity(amount) > utils.parse_quantity(limited[name])
        for name, amount in requested.items()
        if name in limited and not _OBJECT_COUNT.fullmatch(name)
    )
