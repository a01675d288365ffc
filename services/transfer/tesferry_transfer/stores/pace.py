"""Tells a download that is slow from one that will never end."""

from tesferry.errors import StorageError
from tesferry.v1.failure_pb2 import Reason

_SLOWEST_BYTES_PER_SECOND = 100


class TooSlowError(StorageError):
    """A response arrives, but so slowly that its bytes do not count as progress."""


class Pace:
    """The seconds `waited` for a server, and the bytes `received`, since it last sent enough."""

    def __init__(self, server: str, timeout: float) -> None:
        self.waited = 0.0
        self.received = 0
        self.enough = timeout * _SLOWEST_BYTES_PER_SECOND
        self._server = server
        self._timeout = timeout

    def count(self, size: int) -> None:
        self.received += size
        if self.received >= self.enough:
            self.waited, self.received = 0, 0

    def check(self) -> None:
        if self.received and self.waited >= self._timeout:
            raise TooSlowError(
                Reason.REASON_UNAVAILABLE,
                f"{self._server} sent only {self.received} bytes in {self._timeout:g} s. Check "
                "the server and the network.",
            )
