"""Each engine runs with its gateway and its store in a network that has only loopback.

An engine's fixture has module scope, so that it installs first, in the machine's own network.
"""

import ctypes
import os
import subprocess

import pytest

from tests.engines.lab import Lab
from tests.support.s3 import minio_server

CLONE_NEWNET = 0x40000000


@pytest.fixture
def loopback_only():
    """Moves this thread, and so all that it starts, into a new network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as original:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(original.fileno(), CLONE_NEWNET) == 0


@pytest.fixture
def store(loopback_only, tmp_path):
    with minio_server(tmp_path / "minio") as server:
        yield server


@pytest.fixture
def lab(loopback_only, tmp_path):
    with Lab(tmp_path) as lab:
        yield lab
