"""The files through which an executor Pod gets its command and gives back its output.

They are in a directory of the workspace that only that executor mounts. launcher.c uses them.
"""

import os
import sysconfig
from contextlib import suppress
from pathlib import Path

from tesferry import StorageError
from tesferry.files import paths
from tesferry.files.rooted import Root
from tesferry_kube.api import Object
from tesferry_kube.manifests import launch_directory
from tesferry_worker.runtimes.interface import TAIL_BYTES, Step

_LAUNCHER = Path(sysconfig.get_path("scripts"), "tesferry-launcher")
_LAUNCHER_FAILED = 125
_STREAMS = ("stdout", "stderr")


def prepare(step: Step, workspace: Root) -> None:
    executor = step.executor
    variables = {**executor.env, "TES_WORK_DIR": "/"}
    strings = [
        paths.normalise(executor.stdin or "/dev/null"),
        *step.sinks,
        *(f"{name}={value}" for name, value in variables.items()),
        "",
        *executor.command,
    ]
    directory = launch_directory(step.index)
    workspace.make_directory(directory, 0o755)
    for name, mode, content in (
        ("launcher", 0o755, _LAUNCHER.read_bytes()),
        ("command", 0o644, "".join(f"{each}\0" for each in strings).encode()),
        *((stream, 0o666, b"") for stream in _STREAMS),
    ):
        with open(
            workspace.open(f"{directory}/{name}", os.O_WRONLY | os.O_CREAT, mode), "wb"
        ) as file:
            file.write(content)


def tails(step: Step, workspace: Root) -> list[str]:
    """The end of stdout and of stderr, so far."""
    sinks = step.sinks
    return [
        "" if sink == "/dev/null" else _tail(step, workspace, _STREAMS[sinks.index(sink)])
        for sink in sinks
    ]


def complaint(ended: Object) -> str:
    """From a container's final state: why the launcher itself failed, or "" if it did not."""
    message: str = ended.get("message", "") if ended["exitCode"] == _LAUNCHER_FAILED else ""
    return message.removeprefix("launcher: ") if message.startswith("launcher: ") else ""


def _tail(step: Step, workspace: Root, stream: str) -> str:
    path = f"{launch_directory(step.index)}/{stream}"
    # An executor that runs as root may have replaced the file.
    with suppress(OSError, StorageError), open(workspace.open(path), "rb") as file:
        return file.read(TAIL_BYTES).decode(errors="replace")
    return ""
