"""JSON or YAML bytes as plain data, within the stated limits."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import yaml

from tesferry import limits
from tesferry.errors import quoted


class Bare(NamedTuple):
    """An unquoted number, flag or date. The schema decides whether it means `text` or `value`."""

    text: str
    value: object


class DocumentSyntaxError(Exception):
    """The bytes are not a document, or pass a limit."""


def parse(data: bytes) -> object:
    if len(data) > limits.DOCUMENT_BYTES:
        raise DocumentSyntaxError(f"it is over {limits.DOCUMENT_BYTES // limits.MIB} MiB. Split it")
    try:
        return json.loads(data, parse_float=_bare_float, object_pairs_hook=_json_object)
    except (ValueError, RecursionError):
        return _parse_yaml(data)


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
        except (ValueError, KeyError):
            return Bare(node.value, node.value)


for _tag in ("bool", "int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_bare)
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _parse_yaml(data: bytes) -> object:
    # PyYAML's own messages quote the offending line, which may hold a secret.
    try:
        _check_shape(data)
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise DocumentSyntaxError(f"{where}{error.problem}. Correct the JSON or YAML") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise DocumentSyntaxError(f"line {line}: {error.reason}. Save it as UTF-8 text") from None


def _check_shape(data: bytes) -> None:
    """Refuse deep nesting and alias bombs from the event stream, before anything is built."""
    values = aliased = 0
    anchored: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, _Loader):
        values += 1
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
        if len(opened) > limits.DOCUMENT_DEPTH:
            raise DocumentSyntaxError(f"it nests deeper than {limits.DOCUMENT_DEPTH}. Flatten it")
        if aliased > limits.ALIASED_VALUES:
            raise DocumentSyntaxError(
                f"its aliases stand for more than {limits.ALIASED_VALUES} values. Use fewer"
            )
