"""Where a response's body arrives."""

import io
from typing import TYPE_CHECKING

from tesferry_transfer.stores.base import Sink

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Body(io.RawIOBase):
    """Keeps what is written until it is taken, or gives it to a `sink` at once.

    One step of libcurl can bring megabytes. A sink gets them while they are still in the
    processor's cache, and needs no new memory for them.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.sink: Sink | None = None
        self.arrived = 0
        self._kept: list[bytes] = []
        self._error: Exception | None = None

    def take(self) -> bytes:
        """What was kept of the bytes that have `arrived`. Raises what the sink raised."""
        if self._error:
            raise self._error
        kept, self._kept, self.arrived = self._kept, [], 0
        return b"".join(kept)

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer", /) -> int:
        chunk = memoryview(data)
        self.arrived += len(chunk)
        if not self.sink:
            self._kept.append(bytes(chunk))
        elif not self._error:
            try:
                self.sink(chunk)
            except Exception as error:  # It cannot cross libcurl.
                self._error = error
        return len(chunk)
