"""What a program writes to colour a terminal or move its cursor."""

import re

# `tput sgr0` begins with the last of these, which chooses a character set.
_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[@-~]|\(B)")


def strip_escape_sequences(text: str) -> str:
    return _SEQUENCE.sub("", text)
