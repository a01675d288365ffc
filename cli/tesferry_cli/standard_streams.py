"""A command's stdout and stderr, set up so that printing cannot cut a task short."""

import io
import sys
from contextlib import suppress


class _LossyText(io.TextIOWrapper):
    """Drops what cannot be written, as when its reader has gone or its disk is full."""

    def write(self, text: str, /) -> int:
        with suppress(OSError):
            super().write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()


def replace_standard_streams() -> None:
    """A character that the locale lacks is escaped, and a log that fails is no error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if plain := sys.stderr:
        sys.stderr = _LossyText(plain.buffer, plain.encoding, plain.errors, line_buffering=True)
