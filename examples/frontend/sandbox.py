"""One executor under bubblewrap. All that a runtime needs from the plan is `mounts`."""

import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import IO

from tesferry.v1.plan_pb2 import StoragePlan
from tesferry.v1.task_pb2 import Executor, ExecutorLog

# This machine's tools stand in for the image.
SANDBOX = """bwrap --unshare-all --die-with-parent --new-session --cap-drop ALL
    --proc /proc --dev /dev --tmpfs /tmp --ro-bind /usr /usr --ro-bind /bin /bin --ro-bind /lib /lib
    --ro-bind-try /lib64 /lib64 --ro-bind-try /etc/alternatives /etc/alternatives
    --clearenv --setenv PATH /usr/local/bin:/usr/bin:/bin --setenv HOME /tmp""".split()
TAIL_BYTES = 10_000


def execute(
    executor: Executor,
    plan: StoragePlan,
    workspace: str,
    options: Sequence[str],
    canceled: threading.Event,
) -> ExecutorLog:
    workdir = executor.workdir or "/"
    command = [*SANDBOX, *options, "--dir", workdir]
    for mount in plan.mounts:
        command += ["--bind", f"{workspace}/{mount.sub_path}", mount.path]
    for name, value in executor.env.items():
        command += ["--setenv", name, value]
    # Streams are opened inside the sandbox, where a link cannot lead to a file of the host.
    script = f'exec "$@" {redirections(executor)}'
    command += ["--chdir", workdir, "--", "/bin/sh", "-c", script, "sh", *executor.command]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        while process.poll() is None and not canceled.wait(0.05):
            pass
        process.kill()
        code = process.wait()
        return ExecutorLog(
            exit_code=code if code >= 0 else 128 - code, stdout=tail(stdout), stderr=tail(stderr)
        )


def redirections(executor: Executor) -> str:
    files = {"<": executor.stdin, ">": executor.stdout, "2>": executor.stderr}
    words = {sign: shlex.quote(path) for sign, path in files.items() if path}
    if executor.stderr and executor.stderr == executor.stdout:
        words["2>"] = "&1"
    return " ".join(sign + word for sign, word in words.items())


def tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
    return file.read().decode(errors="replace")
