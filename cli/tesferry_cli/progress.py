"""A worker's progress for whoever reads stderr."""

import sys
from contextlib import AbstractContextManager, nullcontext

from tesferry_worker.observer import LogObserver, Observer


def observing() -> AbstractContextManager[Observer]:
    """Bars on a terminal, log lines anywhere else."""
    if not sys.stderr.isatty():
        return nullcontext(LogObserver())
    from tesferry_cli.bars import drawing_bars

    return drawing_bars()
