"""Text for a person's terminal. A task's text may not move the cursor or fake a line there."""

import re
from collections.abc import Iterator, Sequence

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LAST_LINES = 10


def printable(text: str, *, keep: str = "") -> str:
    """Without colours, and with each other control character escaped, unless it is in `keep`."""
    plain = _COLOUR.sub("", text)
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else repr(found[0])[1:-1], plain)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def last_lines(stdout: str, stderr: str) -> Iterator[str]:
    for name, text in (("stdout", stdout), ("stderr", stderr)):
        if text:
            yield f"The end of {name}:"
            for line in text.splitlines()[-_LAST_LINES:]:
                yield "  | " + printable(line, keep="\t")
