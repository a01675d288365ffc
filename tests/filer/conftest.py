import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.ferry import read_tree, write_tree
from tests.support.processes import installed

MARKER = "TESK_OUTPUT_FILE_LOGS "


@dataclass
class Pod:
    """The installed `filer`, with the task's paths below `root` and `shared` as /shared."""

    root: Path
    shared: Path

    def run(self, direction, *entries, status=0, flags=(), **fields):
        data = json.dumps({direction: entries} | fields)
        ended = installed("filer", direction, data, *flags)
        assert (ended.returncode, ended.stderr) == (status, ""), ended.stdout
        return ended.stdout

    def stage(self, *inputs, **options):
        return self.run("inputs", *inputs, **options)

    def publish(self, *outputs, **options):
        return self.run("outputs", *outputs, **options)

    def report(self, *outputs, **options):
        """The last line's JSON."""
        line = self.publish(*outputs, **options).splitlines()[-1]
        assert line.startswith(MARKER)
        return json.loads(line.removeprefix(MARKER))

    def make(self, files):
        write_tree(self.root, files)

    def files(self):
        return read_tree(self.root)


@pytest.fixture
def pod(tmp_path, monkeypatch):
    pod = Pod(tmp_path / "task", tmp_path / "shared")
    for directory in (pod.root, pod.shared):
        directory.mkdir()
    monkeypatch.setenv("FILER_TASK_ROOT", os.fspath(pod.root))
    monkeypatch.setenv("HOST_BASE_PATH", "/shared")
    monkeypatch.setenv("CONTAINER_BASE_PATH", os.fspath(pod.shared))
    return pod
