"""Starting, awaiting and ending the processes that tests need."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

BIN = Path(sys.executable).parent


def free_port():
    """A closed connection holds it for a minute, so the kernel gives it to no other test.

    A server can still listen on it, since they all set SO_REUSEADDR.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return probe.getsockname()[1]


def free_ports(count):
    return [free_port() for _ in range(count)]


def port_is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return value


@contextmanager
def background(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def installed(program, *arguments, **options):
    """Run one of the project's installed commands to its end."""
    command = [BIN / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
