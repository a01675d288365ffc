"""The dates in HTTP headers."""

from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache


@lru_cache(256)  # A directory's files have few different times.
def parse(date: str) -> int | None:
    """Seconds since 1970, or None if it is no date. One without a zone is in GMT."""
    with suppress(ValueError, OverflowError):
        if parsed := parsedate_tz(date):
            return mktime_tz(parsed)
    return None
