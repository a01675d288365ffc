"""Writes the reference of config keys: python -m tools.settings_page DESCRIPTOR_SET PAGE."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tesferry.documents.schema import enum_words
from tools.markdown import link, table, write_page
from tools.protos import PACKAGE, Protos

_OPENING = """\
# Settings

Every key of the config file. [Configuration](operating/configuration.md) says how the file is read,
and lists the environment variables."""
_TOP = "Top level"
_WELL_KNOWN = {"google.protobuf.Duration": "duration", "google.protobuf.Struct": "object"}


def blocks(protos: Protos) -> Iterator[str]:
    config = protos.pool.FindMessageTypeByName(f"{PACKAGE}.Config")
    headings = _headings(config)
    yield _OPENING
    for message in sorted(headings, key=lambda each: (each != config, headings[each])):
        yield f"## {headings[message]}"
        if message != config:
            yield protos.summary(message.full_name)
        rows = (
            (f"`{field.json_name}`", _type(field, headings), _meaning(protos, field))
            for field in message.fields
        )
        yield table(("Key", "Type", "Meaning"), rows)


def _headings(config: Any) -> dict[Any, str]:
    """Each section, named by the shortest path of keys that leads to it."""
    headings, pending = {config: _TOP}, [(config, "")]
    for message, prefix in pending:
        for field in message.fields:
            section = field.message_type
            if section and section.file == config.file and section not in headings:
                headings[section] = prefix + field.json_name
                pending.append((section, f"{headings[section]}."))
    return headings


def _type(field: Any, headings: dict[Any, str]) -> str:
    if message := field.message_type:
        name = _WELL_KNOWN.get(message.full_name) or link(headings[message])
    elif field.enum_type:
        name = "choice"
    else:
        name = {field.TYPE_STRING: "text", field.TYPE_BOOL: "flag"}.get(field.type, "number")
    return f"{name} list" if field.is_repeated else name


def _meaning(protos: Protos, field: Any) -> str:
    sentences = [protos.summary(field.full_name)]
    if enum := field.enum_type:
        for word, number in enum_words(enum).items():
            meaning = protos.summary(enum.full_name, enum.values_by_number[number].name)
            sentences.append(f"`{word}`: {meaning}")
    return "<br>".join(sentences)


if __name__ == "__main__":
    descriptor_set, page = map(Path, sys.argv[1:])
    write_page(page, blocks(Protos(descriptor_set)))
