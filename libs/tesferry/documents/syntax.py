"""JSON or YAML bytes as plain data, within the stated limits."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import islice
from typing import Any, NamedTuple

import yaml

from tesferry import limits
from tesferry.errors import quoted

_STRING = rb'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = rb"//[^\n]*|/\*.*?(?:\*/|\Z)"
_OPENS_AS_JSON = re.compile(rb'(?:\s|%b)*+\{(?:\s|%b)*+"' % (_COMMENT, _COMMENT), re.DOTALL)
# The `//` of an unquoted URL is no comment.
_STRING_OR_COMMENT = re.compile(
    rb"%b|(?<![^\s,{}\[\]\"])(?:(?:%b)\s*+)++" % (_STRING, _COMMENT), re.DOTALL
)
_STRING_OR_LAST_COMMA = re.compile(_STRING + rb"|,(?=\s*+[\]}])", re.DOTALL)
_STRING_OR_OPENER = re.compile(_STRING + rb"|[,{\[]", re.DOTALL)
_TO_SPACES = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))
_TOO_MANY = f"it has more than {limits.DOCUMENT_VALUES} values. Split it"

# What pasted text brings along, and YAML's own messages do not name.
_STRAYS = {
    rb"^ *\t": "Indent with spaces, not tabs",
    rb"\xc2\xa0": "Replace the no-break space on or just before that line with a plain one",
    rb"^```": "Remove the Markdown fence",
}


class Bare(NamedTuple):
    """An unquoted number, flag or date. The schema decides whether it means `text` or `value`."""

    text: str
    value: object


class DocumentSyntaxError(Exception):
    """The bytes are not a document, or pass a limit."""


def parse(data: bytes) -> object:
    if len(data) > limits.DOCUMENT_BYTES:
        raise DocumentSyntaxError(f"it is over {limits.DOCUMENT_BYTES // limits.MIB} MiB. Split it")
    data = data.removeprefix(codecs.BOM_UTF8)
    _count_json_values(data)
    try:
        return _parse_json(data)
    except (ValueError, RecursionError):
        pass
    # YAML would take a `// comment` in a list for part of the next item.
    if _OPENS_AS_JSON.match(data) and (uncommented := _blanked(_STRING_OR_COMMENT, data)) != data:
        return _parse_uncommented(uncommented)
    return _parse_yaml(data)


def _count_json_values(data: bytes) -> None:
    """Refuse a flood of tiny values, each of which would take far more memory than its text."""
    if sum(map(data.count, b",{[")) > limits.DOCUMENT_VALUES:
        openers = (match for match in _STRING_OR_OPENER.finditer(data) if not match[1])
        if next(islice(openers, limits.DOCUMENT_VALUES, None), None):
            raise DocumentSyntaxError(_TOO_MANY)


def _parse_json(data: bytes) -> object:
    return json.loads(
        data, parse_float=_bare_float, parse_constant=_bare_float, object_pairs_hook=_json_object
    )


def _parse_uncommented(data: bytes) -> object:
    try:
        return _parse_json(_blanked(_STRING_OR_LAST_COMMA, data))
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise DocumentSyntaxError(f"{where}: {error.msg}. Correct the JSON") from None
    except (ValueError, RecursionError):
        return _parse_yaml(data)  # It names the line that is not text, or the limit.


def _blanked(pattern: re.Pattern[bytes], data: bytes) -> bytes:
    """`data` with spaces for each match that is not a string, so that nothing else moves."""
    blanked = bytearray(data)
    for count, match in enumerate(pattern.finditer(data)):
        if count > 3 * limits.DOCUMENT_VALUES:  # Each value may have a key and a comment.
            raise DocumentSyntaxError(_TOO_MANY)
        if match.lastindex is None:
            blanked[match.start() : match.end()] = match[0].translate(_TO_SPACES)
    return bytes(blanked)


def _bare_float(text: str) -> Bare:
    return Bare(text, float(text))


def _json_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        _refuse_repeats((key for key, _ in pairs), "")
    return mapping


def _refuse_repeats(keys: Iterable[str], where: str) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise DocumentSyntaxError(f"{where}the key {quoted(key)} is given twice. Keep one")


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        _refuse_repeats(keys, f"in the mapping at line {node.start_mark.line + 1}, ")
        return super().construct_mapping(node, deep)

    def construct_bare(self, node: yaml.ScalarNode) -> Bare:
        try:
            return Bare(node.value, yaml.CSafeLoader.yaml_constructors[node.tag](self, node))
        except ValueError:
            return Bare(node.value, node.value)


for _tag in ("bool", "int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_bare)
for _tag in ("timestamp", "value", "merge"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _parse_yaml(data: bytes) -> object:
    # PyYAML's own messages quote the offending line, which may hold a secret.
    try:
        _check_shape(data)
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        remedy = _remedy(data, mark.line if mark else 0)
        raise DocumentSyntaxError(f"{where}{error.problem}. {remedy}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise DocumentSyntaxError(f"line {line}: {error.reason}. Save it as UTF-8 text") from None


def _remedy(data: bytes, line: int) -> str:
    nearby = b"\n".join(data.split(b"\n", line + 1)[max(line - 1, 0) : line + 1])
    remedies = (text for stray, text in _STRAYS.items() if re.search(stray, nearby, re.MULTILINE))
    return next(remedies, "Correct the JSON or YAML")


def _check_shape(data: bytes) -> None:
    """Refuse tags, deep nesting and alias bombs from the event stream, before anything is built."""
    values = aliased = 0
    anchored: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, _Loader):
        values += 1
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            start_mark: Any = event.start_mark
            raise DocumentSyntaxError(
                f"line {start_mark.line + 1}: `!` starts a YAML tag. Put the value in quotes"
            )
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            anchored[event.anchor] = limits.ALIASED_VALUES + 1  # An alias inside its own anchor.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = values - start
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1 + len(event.value) // 256
            values += anchored[event.anchor] - 1
        elif isinstance(event, yaml.AliasEvent):
            values += anchored.get(event.anchor, 0)
            aliased += anchored.get(event.anchor, 0)
        _check_counts(len(opened), aliased, values)


def _check_counts(depth: int, aliased: int, values: int) -> None:
    if depth > limits.DOCUMENT_DEPTH:
        raise DocumentSyntaxError(f"it nests deeper than {limits.DOCUMENT_DEPTH}. Flatten it")
    if aliased > limits.ALIASED_VALUES:
        raise DocumentSyntaxError(
            f"its aliases stand for more than {limits.ALIASED_VALUES} values. Use fewer"
        )
    if values > limits.DOCUMENT_VALUES:
        raise DocumentSyntaxError(_TOO_MANY)
