"""Temporary files that take their final name only when they are whole."""

import hashlib
import itertools
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tesferry.errors import StorageError, TesferryError, from_os_error, quoted
from tesferry.files.rooted import Place, list_directory
from tesferry.v1.failure_pb2 import Reason

_CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW


@dataclass(slots=True)
class TemporaryFile:
    """A private file being written. It gets `mode` just before it gets its name."""

    fd: int
    mode: int


class TemporaryFiles:
    """Names one call's temporary files `.tesferry-<owner>-<call>-<number>`.

    A repeat of the call has the same owner, and so can tell the files that a killed try left from
    those that another task is writing. If the earlier try is in fact alive, its rename then fails,
    so it can never give a final name to bytes that it did not write.
    """

    def __init__(self, owner: str) -> None:
        self._owned = f".tesferry-{hashlib.sha256(os.fsencode(owner)).hexdigest()[:16]}-"
        self._ours = f"{self._owned}{secrets.token_hex(6)}-"
        self._numbers = itertools.count()
        self._swept: set[str] = set()

    @contextmanager
    def replacing(self, place: Place, mode: int, *, durable: bool) -> Iterator[TemporaryFile]:
        """Make `place` hold all that is written to the temporary file, or leave it as it was."""
        self._sweep(place)
        name = f"{self._ours}{next(self._numbers)}"
        temporary = TemporaryFile(os.open(name, _CREATE, 0o600, dir_fd=place.directory), mode)
        with removed_on_failure(place.directory, name):
            try:
                yield temporary
                with _needed_for_rename("chmod"):
                    os.fchmod(temporary.fd, temporary.mode)
                if durable:
                    os.fsync(temporary.fd)
            finally:
                os.close(temporary.fd)
            with _needed_for_rename("rename"):
                os.rename(name, place.name, src_dir_fd=place.directory, dst_dir_fd=place.directory)

    def _sweep(self, place: Place) -> None:
        directory = f"{place.root}/{place.path}".rpartition("/")[0]
        if directory in self._swept:
            return
        self._swept.add(directory)
        with suppress(OSError):  # A drop box may allow writing without listing.
            for name, _ in list_directory(place.directory):
                if name.startswith(self._owned) and not name.startswith(self._ours):
                    with suppress(FileNotFoundError):
                        os.unlink(name, dir_fd=place.directory)


@contextmanager
def removed_on_failure(directory: int, name: str) -> Iterator[None]:
    """Remove an unfinished file if the block fails, and add to the error if that fails too."""
    try:
        yield
    except BaseException as error:
        try:
            os.unlink(name, dir_fd=directory)
        except FileNotFoundError:
            pass
        except OSError as leftover:
            cause = from_os_error(error) if isinstance(error, OSError) else error
            if isinstance(cause, TesferryError):
                raise LeftoverError(
                    cause.reason,
                    f"{cause} The unfinished file {quoted(name)} beside it could not be removed "
                    f"({leftover.strerror}); remove it by hand.",
                ) from None
        raise


class LeftoverError(StorageError):
    """A failure that left a file behind. It is not retried, since success would hide that."""


@contextmanager
def _needed_for_rename(operation: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise StorageError(
            Reason.REASON_UNAVAILABLE,
            "its temporary file was removed by something else. Run one call per task at a time.",
        ) from None
    except IsADirectoryError:
        raise StorageError(
            Reason.REASON_CONFLICT, "a directory is in its place. Give one of them another path."
        ) from None
    except OSError as error:
        translated = from_os_error(error)
        if translated.reason not in (Reason.REASON_FILESYSTEM, Reason.REASON_ACCESS_DENIED):
            raise translated from None
        raise StorageError(
            Reason.REASON_FILESYSTEM,
            f"{operation} failed: {error.strerror}. If this is a write mount whose driver has no "
            f"{operation}, such as Mountpoint, set MountedWrite.Publish to direct.",
        ) from None
