"""The files through which an executor Pod gets its command and gives back its output.

They are in a directory of the workspace that only that executor mounts. launcher.c reads them.
"""

import os
import shutil
import sysconfig
from contextlib import closing, suppress

from tesferry import StorageError, paths
from tesferry.rooted import Root
from tesferry_cli.runtimes.interface import Step
from tesferry_cli.runtimes.streams import FileSink
from tesferry_planner.cluster.manifests import launch_directory
from tesferry_planner.cluster.settings import LAUNCH_DIRECTORY

_LAUNCHER = os.path.join(sysconfig.get_path("scripts"), "tesferry-launcher")


def prepare(step: Step, workspace: Root) -> None:
    directory, executor = launch_directory(step.index), step.executor
    workspace.make_directory(directory, 0o777)
    with (
        open(_LAUNCHER, "rb") as launcher,
        open(
            workspace.open(f"{directory}/launcher", os.O_WRONLY | os.O_CREAT, 0o755), "wb"
        ) as copy,
    ):
        shutil.copyfileobj(launcher, copy)
    variables = {**executor.env, "TES_WORK_DIR": "/"}
    strings = [
        paths.normalise(executor.stdin or "/dev/null"),
        *_sinks(step),
        *(f"{name}={value}" for name, value in variables.items()),
        "",
        *executor.command,
    ]
    with open(
        workspace.open(f"{directory}/command", os.O_WRONLY | os.O_CREAT, 0o644), "wb"
    ) as file:
        file.writelines(f"{each}\0".encode() for each in strings)


def tails(step: Step, workspace: Root) -> list[str]:
    """The end of stdout and of stderr, or "" for one that the executor has removed or hidden."""
    return [_tail(step, workspace, sink) for sink in _sinks(step)]


def _sinks(step: Step) -> list[str]:
    """The files of stdout and stderr. One that the task does not name is in LAUNCH_DIRECTORY."""
    named = {
        f"/dev/{stream}": paths.normalise(getattr(step.executor, stream) or f"/dev/{stream}")
        for stream in ("stdout", "stderr")
    }
    targets = (named.get(path, path) for path in named.values())
    return [path.replace("/dev", LAUNCH_DIRECTORY) if path in named else path for path in targets]


def _tail(step: Step, workspace: Root, path: str) -> str:
    if name := paths.below(path, LAUNCH_DIRECTORY):
        path = f"{launch_directory(step.index)}/{name}"
    with suppress(OSError, StorageError), closing(FileSink(workspace.open(path))) as sink:
        return sink.tail().decode(errors="replace")
    return ""
