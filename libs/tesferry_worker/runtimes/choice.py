"""Choosing a runtime that works on this machine."""

import os
import signal

import structlog

from tesferry import TesferryError, teams
from tesferry.config import KEYS_FILE_VARIABLE
from tesferry.v1.config_pb2 import Config
from tesferry.v1.failure_pb2 import Reason
from tesferry_worker.runtimes.container import ContainerRuntime
from tesferry_worker.runtimes.host import HostRuntime
from tesferry_worker.runtimes.process import ProcessRuntime
from tesferry_worker.runtimes.sandbox import SandboxRuntime

log = structlog.get_logger()

RUNTIMES = ("container", "sandbox", "process")


def choose_runtime(
    name: str | None = None, *, isolated: bool = False, config: Config | None = None
) -> HostRuntime:
    """The runtime of that name, or else the best that works.

    `process` is never the default with `isolated`, and is refused if the config has `Teams`.
    Call it on the main thread.
    """
    # A parent can pass on an ignored SIGCHLD, under which every child's exit code reads as 0.
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    config = config or Config()
    if name:
        return _runtime(name, config)
    failures = []
    for candidate in ("container", "sandbox"):
        try:
            return _runtime(candidate, config)
        except TesferryError as error:
            log.debug("runtime does not work", runtime=candidate, cause=str(error))
            failures += error.failures
    if not (isolated or config.teams):
        return ProcessRuntime()
    refusal = TesferryError(
        Reason.REASON_NOT_CONFIGURED,
        "--runtime process needs neither, but lets every task do all that this user can.",
    )
    raise TesferryError.from_failures(failures if config.teams else failures + refusal.failures)


def _runtime(name: str, config: Config) -> HostRuntime:
    """Raises TesferryError if it cannot work here."""
    if name == "container":
        return ContainerRuntime()
    if name == "sandbox":
        return SandboxRuntime(_private_paths(config))
    if config.teams:
        raise TesferryError(
            Reason.REASON_INVALID_CONFIG,
            "cannot be kept apart by the process runtime, in which a task reads all that this "
            "user can. Use --runtime container or sandbox.",
            field="Teams",
        )
    return ProcessRuntime()


def _private_paths(config: Config) -> list[str]:
    found = [config.worker.work_dir, config.transfer.cache.directory]
    found.append(os.environ.get(KEYS_FILE_VARIABLE, ""))
    for own in teams.configs(config).values():
        found += [own.shared_volume.container_base_path, *teams.mount_paths(own)]
        found += [path for _, path in teams.login_files(own)]
    return [path for path in found if path]
