"""Clean-up that happens even if this process is killed with SIGKILL."""

import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def after_death(script: str, *arguments: str) -> Iterator[None]:
    """Run a shell script, with `arguments` as $1 and on, if this process dies during the block.

    A shell waits to read from a pipe, which the kernel closes when this process ends.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", f"read -r _; {script}", "tesferry-watchdog", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def group_killed_after_death(group: int) -> AbstractContextManager[None]:
    return after_death('kill -s KILL -- "-$1"', str(group))
