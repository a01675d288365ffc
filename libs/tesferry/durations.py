"""Spans of time, for people."""

from datetime import UTC, datetime

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def moment(timestamp: str | None) -> datetime:
    """The time of an RFC 3339 text. None is now, as the end of something that goes on."""
    return datetime.fromisoformat(timestamp) if timestamp else datetime.now(UTC)


def between(start: str, end: str | None = None) -> str:
    """In its two largest units, such as `3 min 20 s`."""
    seconds = max((moment(end) - moment(start)).total_seconds(), 0)
    if seconds < 10:
        return f"{seconds:.1f} s"
    parts: list[str] = []
    for unit, length in _UNITS:
        count, seconds = divmod(seconds, length)
        if count or parts:
            parts.append(f"{count:.0f} {unit}")
    return " ".join(parts[:2])
