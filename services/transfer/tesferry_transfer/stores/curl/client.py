"""Sends requests over a pool of kept-alive connections."""

import errno
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import pycurl

from tesferry.errors import from_os_error
from tesferry.process.cancellation import CancelToken
from tesferry_transfer.scheduling.retries import Retrier
from tesferry_transfer.stores.addresses import Guard
from tesferry_transfer.stores.curl import failures, proxies
from tesferry_transfer.stores.curl.connection import Connection
from tesferry_transfer.stores.curl.request import Origin, Request
from tesferry_transfer.stores.curl.response import Response

# Servers close idle connections, Apache after five seconds.
_IDLE_SECONDS = 4
_SENDABLE_TARGET = re.compile(r"[!-~]+")


class ConnectionPool:
    """One for a process, used from any thread.

    A `guard` judges each address that is connected to, except a proxy's.

    It has no lock, which threads would queue for at every request. An idle connection belongs to
    the thread that pops it from the dictionary.
    """

    def __init__(self, timeout: float, most_idle: int, guard: Guard | None = None) -> None:
        self.timeout = timeout
        self._most_idle = most_idle
        self._guard = guard
        self._idle: dict[Connection, float] = {}  # Oldest first, each with its expiry.
        self.proxy_for = lru_cache(256)(proxies.proxy_for)

    def close(self) -> None:
        for connection in list(self._idle):
            self._discard(connection)

    def take(self, origin: Origin) -> Connection:
        """An idle connection to this server, or else a new one."""
        now, idle = time.monotonic(), list(self._idle)
        for connection in idle:
            if self._idle.get(connection, 0) >= now:
                break
            self._discard(connection)
        for connection in reversed(idle):
            if connection.origin == origin and self._idle.pop(connection, 0.0) > 0:
                return connection
        if not origin.authority.isascii():
            raise failures.unsendable()
        proxy = self.proxy_for(origin)
        try:
            return Connection(origin, proxy, None if proxy else self._guard)
        except pycurl.error:  # libcurl does not say why, but a handle needs only descriptors.
            self.close()
            raise from_os_error(OSError(errno.EMFILE, os.strerror(errno.EMFILE))) from None

    def keep(self, connection: Connection) -> None:
        self._idle[connection] = time.monotonic() + _IDLE_SECONDS
        for oldest in list(self._idle)[: -self._most_idle]:
            self._discard(oldest)

    def _discard(self, connection: Connection) -> None:
        if self._idle.pop(connection, None):
            connection.close()


class CallClient:
    """Sends one call's requests, and tells its retrier which servers have answered."""

    def __init__(self, pool: ConnectionPool, cancel: CancelToken, retrier: Retrier) -> None:
        self.pool = pool
        self._cancel = cancel
        self._retrier = retrier

    @contextmanager
    def send(
        self, request: Request, interruptible: bool = True, timeout: float = math.inf
    ) -> Iterator[Response]:
        """The response, whatever its status. `timeout` shortens the wait for its headers."""
        values = "".join(request.headers.values())
        is_plain = values.isascii() and values.isprintable()
        if not (is_plain and _SENDABLE_TARGET.fullmatch(request.target)):
            raise failures.unsendable()
        cancel = self._cancel if interruptible else None
        if cancel:
            cancel.check()
        server = request.origin.authority
        timeout = min(timeout, self._retrier.first_answer_timeout(server) or math.inf)
        connection = self.pool.take(request.origin)
        try:
            connection.start(request)
            response = Response(request, connection, self.pool.timeout, cancel)
            response.await_head(timeout)
            self._retrier.answered(server)
            yield response
            connection.finish(request)
        except BaseException:
            connection.close()
            raise
        self.pool.keep(connection)
