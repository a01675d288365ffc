"""An executor's stdin, stdout and stderr: files of the workspace, and bounded tails."""

import os
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from tesferry import StorageError, paths
from tesferry.errors import quoted
from tesferry.rooted import Root, from_os_error
from tesferry_cli.runtimes.interface import TAIL_BYTES, Step
from tesferry_cli.runtimes.mounts import open_as_executor

_NULL = "/dev/null"
_DRAIN_SECONDS = 2


@contextmanager
def blaming(step: Step, key: str) -> Iterator[None]:
    """Name the executor's field, and the path in it, in any filesystem error."""
    try:
        yield
    except (OSError, StorageError) as error:
        cause = from_os_error(error) if isinstance(error, OSError) else error
        raise StorageError(
            cause.reason,
            f"{quoted(getattr(step.executor, key))}: {cause}",
            field=f"{step.field}.{key}",
        ) from None


class FileSink:
    """A file that the executor writes itself, at full speed."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def tail(self) -> bytes:
        return os.pread(self.fd, TAIL_BYTES, max(0, os.fstat(self.fd).st_size - TAIL_BYTES))

    def close(self) -> None:
        os.close(self.fd)


class PipeSink:
    """A pipe of which only the end is kept. Asking for that end closes it."""

    def __init__(self) -> None:
        source, self.fd = os.pipe()
        self._tail = b""
        self._reader = threading.Thread(target=self._read, args=(source,), daemon=True)
        self._reader.start()

    def tail(self) -> bytes:
        self.close()
        return self._tail

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
            self._reader.join(_DRAIN_SECONDS)  # A daemon that left its process group may hold it.

    def _read(self, source: int) -> None:
        while chunk := os.read(source, 1 << 16):
            self._tail = (self._tail + chunk)[-TAIL_BYTES:]
        os.close(source)


class Streams:
    """Opened through the workspace's root, since an earlier executor may have planted links."""

    def __init__(self, step: Step, workspace: Root) -> None:
        self._step = step
        self._workspace = workspace
        executor = step.executor
        out = paths.normalise(executor.stdout or "/dev/stdout")
        err = paths.normalise(executor.stderr or "/dev/stderr")
        self._targets = (err if out == "/dev/stderr" else out, out if err == "/dev/stdout" else err)
        with ExitStack() as self._opened:
            with blaming(step, "stdin"):
                self.stdin = self._open_source(paths.normalise(executor.stdin or _NULL))
            with blaming(step, "stdout"):
                self.stdout = self.stderr = self._open_sink(self._targets[0])
            if self._targets[1] != self._targets[0]:
                with blaming(step, "stderr"):
                    self.stderr = self._open_sink(self._targets[1])
            self._opened = self._opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def tails(self) -> list[str]:
        """The end of stdout and of stderr. Call it once the executor has ended."""
        return [
            "" if target == _NULL else sink.tail().decode(errors="replace")
            for target, sink in zip(self._targets, (self.stdout, self.stderr), strict=True)
        ]

    def _open_sink(self, path: str) -> FileSink | PipeSink:
        sink: FileSink | PipeSink
        if path in (_NULL, "/dev/stdout", "/dev/stderr"):
            sink = PipeSink()  # Even for /dev/null: a runtime's own complaint arrives here.
        else:
            self._workspace.make_directory(path.rpartition("/")[0], 0o777)
            sink = FileSink(self._workspace.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC))
        self._opened.callback(sink.close)
        return sink

    def _open_source(self, path: str) -> int:
        if path in (_NULL, "/dev/stdin"):
            return subprocess.DEVNULL
        file, is_bound = open_as_executor(self._step.plan, self._workspace, path)
        fd = _piped(file) if is_bound else file
        self._opened.callback(os.close, fd)
        return fd


def _piped(fd: int) -> int:
    """A pipe of a file's bytes. Given the file, a process could reopen it to write, by /proc."""
    outlet, inlet = os.pipe()

    def pour() -> None:
        with suppress(BrokenPipeError), open(fd, "rb") as file, open(inlet, "wb") as pipe:
            shutil.copyfileobj(file, pipe)

    threading.Thread(target=pour, daemon=True).start()
    return outlet
