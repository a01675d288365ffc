"""The rule for names that come from a listing or a directory, and not from the task."""

from tesferry import limits
from tesferry.errors import StorageError
from tesferry.v1.failure_pb2 import Reason


def check_found_path(path: str) -> None:
    """Refuse an absolute path that is not already normal, or that passes a limit."""
    components = path.split("/")[1:]
    if {"", ".", ".."}.intersection(components) or "\0" in path:
        raise StorageError(
            Reason.REASON_UNSAFE_PATH,
            "a name with `.`, `..`, `//` or NUL cannot be placed safely. Rename it.",
        )
    try:
        size = len(path.encode())
    except UnicodeError:
        raise StorageError(Reason.REASON_UNSAFE_PATH, "its name is not UTF-8. Rename it.") from None
    if len(components) > limits.PATH_DEPTH or size > limits.PATH_BYTES:
        raise StorageError(
            Reason.REASON_LIMIT_EXCEEDED,
            f"a path may have {limits.PATH_DEPTH} levels and {limits.PATH_BYTES} bytes. Flatten "
            "the directory, or pack it into an archive.",
        )
