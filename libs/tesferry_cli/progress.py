"""A worker's progress for whoever reads stderr."""

import sys
import time
from contextlib import AbstractContextManager, nullcontext

import structlog

from tesferry.v1.transfer_pb2 import Progress
from tesferry.v1.verifier_pb2 import VerifyResponse
from tesferry_cli.runtimes.interface import Step
from tesferry_cli.worker import Observer, Phase

log = structlog.get_logger()

_SECONDS_BETWEEN_LINES = 10


def observing() -> AbstractContextManager[Observer]:
    """Bars on a terminal, log lines anywhere else."""
    if not sys.stderr.isatty():
        return nullcontext(LogObserver())
    from tesferry_cli.bars import drawing_bars

    return drawing_bars()


class LogObserver(Observer):
    """Logs each phase, and now and then how far it is."""

    def __init__(self) -> None:
        self._next_line = 0.0

    def began(self, phase: Phase, total: int) -> None:
        log.info("phase began", phase=phase.value)
        # The first thing that the verifier waits for is news; the first bytes copied are not.
        self._next_line = time.monotonic() + (phase != Phase.VERIFYING) * _SECONDS_BETWEEN_LINES

    def copied(self, progress: Progress) -> None:
        if self._line_is_due():
            log.info(
                "copying",
                files_done=progress.files_done,
                files_found=progress.files_found,
                bytes_moved=progress.bytes_moved,
            )

    def executing(self, step: Step) -> None:
        log.info("starting an executor", executor=step.index)

    def verified(self, count: int, response: VerifyResponse) -> None:
        for warning in response.warnings:
            log.warning("the verifier warns", warning=warning)
        if response.waiting.count and self._line_is_due():
            log.info(
                "waiting for the bucket",
                verified=count,
                waiting=response.waiting.count,
                files=[{"url": file.url, "seen": file.seen} for file in response.waiting.files],
            )

    def _line_is_due(self) -> bool:
        if due := time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        return due
