"""The empty files and directories in a workspace on which bound inputs are mounted.

One can end up in an output: an executor may move a directory above it, and a kept workspace may
outlive its files in the cache. So each has a time that gives it away wherever it is.
"""

import os
from collections.abc import Mapping

from tesferry.errors import StorageError, from_os_error
from tesferry.files.rooted import Root
from tesferry.v1.failure_pb2 import Reason

# In 1971, and in whole seconds, which every filesystem keeps.
_MARK_NS = 43_210_987 * 10**9


def create_mount_points(workspace: Root, is_directory: Mapping[str, bool]) -> None:
    """`is_directory` has each bound input's path."""
    with Root(workspace.path, fd=os.dup(workspace.fileno())) as without_grafts:
        for path in is_directory:
            try:
                _create(without_grafts, path, is_directory[path])
            except OSError as error:
                raise from_os_error(error, path) from None


def refuse_mount_point(empty: os.stat_result) -> None:
    """For a file or directory that has nothing in it."""
    if empty.st_mtime_ns == _MARK_NS:
        raise StorageError(
            Reason.REASON_NOT_FOUND,
            "it is only the place at which a bound input was mounted, and has none of its bytes. "
            "Have the executor copy that input, and not move a directory above it.",
        )


def _create(workspace: Root, path: str, is_directory: bool) -> None:
    workspace.make_directory(path if is_directory else os.path.dirname(path), 0o777)
    if not is_directory:
        os.close(workspace.open(path, os.O_WRONLY | os.O_CREAT))
    with workspace.locate(path, follow=False) as place:
        os.utime(place.name, ns=(_MARK_NS, _MARK_NS), dir_fd=place.directory, follow_symlinks=False)
