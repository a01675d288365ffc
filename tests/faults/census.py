"""The `tesferry` command, in a process that counts what it holds when it is asked to.

SIGUSR1 logs a census. SIGUSR2 leaks a descriptor, a thread and some memory, so that a test can
show that a census notices. Memory is counted through glibc, so this needs Linux.
"""

import ctypes
import gc
import os
import signal
import socket
import stat
import sys
import threading
import time
from concurrent.futures.thread import _worker
from contextlib import closing, suppress

import structlog

PROGRAM = (sys.executable, __file__)
# Every Python object comes from malloc, which keeps no freed block in a thread's own cache.
ENVIRONMENT = {"PYTHONMALLOC": "malloc", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
_leaked = []


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


def _descriptors():
    """The number of TCP connections that this process has opened, and of all other descriptors.

    Each socket is asked itself. /proc/net/tcp omits a connection that the server has reset, though
    a pool keeps its descriptor until the next request, and that would count as a leak.
    """
    others, listening, ports = 0, set(), []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # Such as the descriptor of this listing.
            if not stat.S_ISSOCK(os.fstat(fd).st_mode):
                others += 1
                continue
            with socket.socket(fileno=os.dup(fd)) as each:
                if each.family == socket.AF_UNIX or each.type != socket.SOCK_STREAM:
                    others += 1
                    continue
                ports.append(each.getsockname()[1])
                if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    listening.add(ports[-1])
    connections = sum(port not in listening for port in ports)
    return connections, others + len(ports) - connections - _of_pooled_handles()


def _of_pooled_handles():
    """libcurl's handle for a kept-alive connection has eventfds of its own, beside the socket.

    Only handles that wait in a pool count here, so any other one shows as a leak.
    """
    if not (client := sys.modules.get("tesferry_transfer.stores.curl.client")):
        return 0
    before = len(os.listdir("/proc/self/fd"))
    with closing(sys.modules["pycurl"].CurlMulti()):
        each = len(os.listdir("/proc/self/fd")) - before
    pools = [found for found in gc.get_objects() if type(found) is client.ConnectionPool]
    return each * sum(len(pool._idle) for pool in pools)


def _threads():
    """The number of Python threads that idle in a named pool, and of all others.

    Pools start their threads on demand. One that was leaked shows in threads of the same name.
    """
    frames, threads = sys._current_frames(), threading.enumerate()
    idle = {
        thread.name
        for thread in threads
        if getattr(frames.get(thread.ident), "f_code", None) is _worker.__code__
        and not thread.name.startswith("ThreadPoolExecutor")
    }
    return len(idle), len(threads) - len(idle)


def _heap_bytes():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    heap = mallinfo()
    return heap.uordblks + heap.hblkhd


def _log_census(*signal_and_frame):
    # Descriptors come first, since collecting garbage would close those that were forgotten.
    connections, descriptors = _descriptors()
    pooled_threads, threads = _threads()
    structlog.get_logger().info(
        "census",
        connections=connections,
        descriptors=descriptors,
        pooled_threads=pooled_threads,
        threads=threads,
        heap_bytes=_heap_bytes(),
    )


def _leak(*signal_and_frame):
    _leaked.extend([os.open(os.devnull, os.O_RDONLY), bytearray(16 << 20)])
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def _wake_main_thread():
    """A handler runs only when the main thread wakes, and the kernel may signal another."""
    while True:
        time.sleep(1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGURG)


if __name__ == "__main__":
    from tesferry_cli.startup import tesferry

    signal.signal(signal.SIGUSR1, _log_census)
    signal.signal(signal.SIGUSR2, _leak)
    signal.signal(signal.SIGURG, lambda *_: None)
    threading.Thread(target=_wake_main_thread, daemon=True).start()
    tesferry()
