"""Finds the paths in a workspace that an output's pattern matches."""

import stat
from collections.abc import Iterator

from wcmatch import fnmatch

from tesferry import limits, paths, patterns
from tesferry.rooted import Root
from tesferry_transfer.call import Call

_FLAGS = fnmatch.CASE | fnmatch.FORCEUNIX


def matches(workspace: Root, pattern: str, call: Call) -> list[str]:
    """The matching files and directories, sorted. As in a shell, `*` and `**` skip names that
    start with a dot, and `**` does not descend through a link."""
    found: set[str] = set()
    for alternative in patterns.alternatives(pattern):
        components = [part for part in alternative.split("/") if part not in ("", ".")]
        found.update(_Search(workspace, components, call).below("/", 0))
    return sorted(found)


class _Search:
    def __init__(self, workspace: Root, components: list[str], call: Call) -> None:
        self._workspace = workspace
        self._components = components
        self._call = call
        self._seen: set[tuple[str, int]] = set()

    def below(self, directory: str, position: int) -> Iterator[str]:
        """What the components from `position` on match in `directory`."""
        if position == len(self._components):
            yield directory
        elif (directory, position) not in self._seen and directory.count("/") <= limits.PATH_DEPTH:
            self._seen.add((directory, position))
            self._call.check()
            if self._components[position] == "**":
                yield from self._any_depth(directory, position)
                return
            is_last = position + 1 == len(self._components)
            for name, kind in self._named(directory, self._components[position]):
                if is_last or kind in (stat.S_IFDIR, stat.S_IFLNK):
                    yield from self.below(paths.join(directory, name), position + 1)

    def _any_depth(self, directory: str, position: int) -> Iterator[str]:
        if position + 1 == len(self._components):
            # A matched directory is published whole, so there is no need to go deeper.
            yield from (paths.join(directory, name) for name, _ in self._named(directory, "*"))
            return
        yield from self.below(directory, position + 1)
        for name, kind in self._named(directory, "*"):
            if kind == stat.S_IFDIR:
                yield from self.below(paths.join(directory, name), position)

    def _named(self, directory: str, component: str) -> list[tuple[str, int]]:
        try:
            listing = dict(self._workspace.list(directory))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [(name, listing[name]) for name in fnmatch.filter(listing, component, flags=_FLAGS)]
