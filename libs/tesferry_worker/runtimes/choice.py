"""Choosing a runtime that works on this machine."""

from collections.abc import Callable

import structlog

from tesferry import TesferryError
from tesferry_worker.runtimes.container import ContainerRuntime
from tesferry_worker.runtimes.interface import Runtime
from tesferry_worker.runtimes.process import ProcessRuntime
from tesferry_worker.runtimes.sandbox import SandboxRuntime

log = structlog.get_logger()

# Best first. Each raises TesferryError if it cannot work here, and the last always can.
RUNTIMES: dict[str, Callable[[], Runtime]] = {
    "container": ContainerRuntime,
    "sandbox": SandboxRuntime,
    "process": ProcessRuntime,
}


def choose_runtime(name: str | None = None) -> Runtime:
    """The runtime of that name, or else the best one that works."""
    *preferred, last = [name] if name else RUNTIMES
    for candidate in preferred:
        try:
            return RUNTIMES[candidate]()
        except TesferryError as error:
            log.debug("runtime does not work", runtime=candidate, cause=str(error))
    return RUNTIMES[last]()
