"""Choosing a runtime that works on this machine."""

from collections.abc import Callable

import structlog

from tesferry import TesferryError
from tesferry.v1.failure_pb2 import Reason
from tesferry_worker.runtimes.container import ContainerRuntime
from tesferry_worker.runtimes.host import HostRuntime
from tesferry_worker.runtimes.process import ProcessRuntime
from tesferry_worker.runtimes.sandbox import SandboxRuntime

log = structlog.get_logger()

# Each raises TesferryError if it cannot work here, which `process` always can.
RUNTIMES: dict[str, Callable[[], HostRuntime]] = {
    "container": ContainerRuntime,
    "sandbox": SandboxRuntime,
    "process": ProcessRuntime,
}


def choose_runtime(name: str | None = None, *, isolated: bool = False) -> HostRuntime:
    """The runtime of that name, or else the best that works. With `isolated`, never `process`."""
    if name:
        return RUNTIMES[name]()
    failures = []
    for candidate in ("container", "sandbox"):
        try:
            return RUNTIMES[candidate]()
        except TesferryError as error:
            log.debug("runtime does not work", runtime=candidate, cause=str(error))
            failures += error.failures
    if not isolated:
        return ProcessRuntime()
    refusal = TesferryError(
        Reason.REASON_NOT_CONFIGURED,
        "--runtime process needs neither, but lets every task do all that this user can.",
    )
    raise TesferryError.from_failures(failures + refusal.failures)
