"""Output wildcards: POSIX patterns, with `{a,b}` and `**`."""

import re
from itertools import takewhile

import bracex

from tesferry import limits
from tesferry.errors import InvalidError, quoted
from tesferry.v1.failure_pb2 import Reason

_WILDCARD = re.compile(r"[*?\[{]")
_LONG_COMPONENT = re.compile(rf"/[^/]{{{limits.NAME_BYTES + 1}}}")


def has_wildcard(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def is_literal(component: str) -> bool:
    """Whether one component of a pattern matches only the name that it spells."""
    return not has_wildcard(component) and "\\" not in component


def literal_root(pattern: str) -> str:
    """The deepest directory that holds every match of a normalised pattern."""
    return "/".join(takewhile(is_literal, pattern.split("/")[:-1])) or "/"


def alternatives(pattern: str) -> list[str]:
    """The pattern with its braces expanded. Raises InvalidError past a limit."""
    expanded = _expand(pattern) if "{" in pattern else [pattern]
    if any(map(_LONG_COMPONENT.search, expanded)):
        raise InvalidError(
            Reason.REASON_LIMIT_EXCEEDED,
            f"{quoted(pattern)} has more than {limits.NAME_BYTES} characters between two slashes. "
            "Shorten it.",
        )
    return expanded


def _expand(pattern: str) -> list[str]:
    try:
        return bracex.expand(pattern, keep_escapes=True, limit=limits.BRACE_ALTERNATIVES)
    except (bracex.ExpansionLimitException, RecursionError):
        raise InvalidError(
            Reason.REASON_LIMIT_EXCEEDED,
            f"the braces in {quoted(pattern)} give more than {limits.BRACE_ALTERNATIVES} "
            "patterns. Use * or list fewer alternatives.",
        ) from None
