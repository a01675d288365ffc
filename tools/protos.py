"""The protos' descriptors together with their comments, which generated code leaves out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

PACKAGE = "tesferry.v1"
# The fields of descriptor.proto that hold named declarations.
_DECLARATIONS = {"message_type", "nested_type", "enum_type", "service", "field", "value", "method"}


class Protos:
    """Reads what protoc writes with `--include_source_info --include_imports`."""

    def __init__(self, descriptor_set: Path) -> None:
        self.pool: Any = DescriptorPool()
        self._comments: dict[str, str] = {}
        for file in FileDescriptorSet.FromString(descriptor_set.read_bytes()).file:
            self.pool.Add(file)
            self._comments.update(_comments(file))

    def comment(self, *names: str) -> str:
        """The Markdown above the declaration whose full name is `names`, joined by dots."""
        return self._comments[".".join(names)]

    def summary(self, *names: str) -> str:
        """The same on one line."""
        return " ".join(self.comment(*names).split())


def _comments(file: FileDescriptorProto) -> Iterator[tuple[str, str]]:
    places = {tuple(place.path): place for place in file.source_code_info.location}
    for name, path in _declarations(file, file.package, ()):
        lines = places[path].leading_comments.splitlines() if path in places else []
        yield name, "\n".join(line.removeprefix(" ") for line in lines)


def _declarations(
    parent: Any, scope: str, path: tuple[int, ...]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The full name of everything declared in `parent`, and its path in the source info."""
    for field, children in parent.ListFields():
        if field.name in _DECLARATIONS:
            for index, child in enumerate(children):
                name, place = f"{scope}.{child.name}", (*path, field.number, index)
                yield name, place
                yield from _declarations(child, name, place)
