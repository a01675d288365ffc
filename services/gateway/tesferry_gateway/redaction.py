"""Hiding the secrets of URLs that stand within a task's text."""

import re
from typing import Any

from tesferry.storage import urls

_SCHEME = "[a-z][a-z0-9]{0,15}://"
# Any scheme, since commands also name databases. A literal name is not redacted, so it must end
# where another URL starts, as in a list with commas.
_URL_IN_TEXT = re.compile(
    rf"""(?:{"|".join(urls.LITERAL_SCHEMES)})://(?:(?!{_SCHEME})[^\s"'])+|{_SCHEME}[^\s"']+""",
    re.IGNORECASE,
)


def redact_urls(value: Any) -> Any:
    """Engines repeat URLs in names, tags and commands, and tools print them."""
    match value:
        case str():
            return _URL_IN_TEXT.sub(lambda found: urls.redact(found[0]), value)
        case list():
            return [redact_urls(item) for item in value]
        case dict():
            return {key: redact_urls(item) for key, item in value.items()}
    return value


def mask_urls(text: str) -> str:
    """As `redact_urls`, but keeping the size in bytes, by which a follower finds its place."""

    def mask(found: re.Match[str]) -> str:
        size = len(found[0].encode())
        kept = urls.redact(found[0]).encode()[:size].decode(errors="ignore")
        return kept + "*" * (size - len(kept.encode()))

    return _URL_IN_TEXT.sub(mask, text)
