"""A trie of the container paths that a task declares.

Only declared paths are nodes, and an edge spans any number of directories, so its size does not
grow with the depth of the paths.
"""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Place:
    """One path, and what the task says about it. Each `..._by` is a task field, or empty."""

    path: str
    declared_by: str
    file_by: str = ""
    directory_by: str = ""
    input_by: str = ""
    is_directory_input: bool = False
    has_several_inputs: bool = False
    is_published: bool = False
    is_stream: bool = False
    is_workdir: bool = False
    parent: "Place | None" = None
    has_children: bool = False

    def ancestors(self) -> Iterator["Place"]:
        place = self.parent
        while place:
            yield place
            place = place.parent


class PathTrie:
    """Paths are normalised. `/` itself is never a parent, since it is never mounted."""

    def __init__(self) -> None:
        self._places: dict[str, Place] = {}

    def __getitem__(self, path: str) -> Place:
        return self._places[path]

    def add(self, path: str, field: str) -> Place:
        if (place := self._places.get(path)) is None:
            place = self._places[path] = Place(path, field)
        return place

    def link(self) -> list[Place]:
        """Join each place to the nearest one above it. Returns them all, parents first."""
        # With the separator lowest, /data/x sorts before /data-2 and each subtree is one run.
        ordered = sorted(self._places.values(), key=lambda place: place.path.replace("/", "\0"))
        above: Place | None = None
        for place in ordered:
            while above and not place.path.startswith(above.path + "/"):
                above = above.parent
            place.parent = above
            if above:
                above.has_children = True
            above = place
        return ordered
