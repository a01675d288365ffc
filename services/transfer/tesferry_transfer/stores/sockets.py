"""Wakes a thread that is blocked on a socket when its call is canceled."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tesferry.process.cancellation import CancelToken


@contextmanager
def interruptible(connection: socket.socket, cancel: CancelToken) -> Iterator[None]:
    """While this is open, canceling shuts the connection down."""

    def shut_down() -> None:
        with suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)  # Below any TLS layer.

    cancel.check()
    with cancel.on_cancel(shut_down):
        yield
