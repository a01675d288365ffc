"""What three mechanisms cost or save: the same download, with each and without it."""

import json
import shutil
import sys

from bench.figures import command, race
from bench.files import GIB, KIB, digests_on_disk, empty, expect, make_files, save
from tests.support.processes import BIN

_TESFERRY = (BIN / "tesferry",)
_UNPINNED = (
    sys.executable,
    "-c",
    "import os; os.sched_setaffinity = lambda *_: None\n"
    "from tesferry_cli.startup import tesferry; tesferry()",
)
_WITH_RICH = (
    sys.executable,
    "-c",
    "from tesferry_cli import startup; startup._import_without = lambda *_: None\n"
    "startup.tesferry()",
)


def checking(lab):
    for name, count, size in (("2,000 x 16 KiB", 2000, 16 * KIB), ("1 GiB", 1, GIB)):
        files = _Published(lab, count, size)
        unchecked = files.staging(IgnoreDigests=["checksum", "etag", "metadata"])
        contenders = {"checked": files.staging(), "unchecked": unchecked}
        evidence = [_evidence(stage()) for stage in contenders.values()]
        assert evidence == [f"x-amz-meta-tesferry-digest: {count}", f"none: {count}"], evidence
        yield files.race(f"{name} down, checked over unchecked", contenders, target=None)


def pinning(lab):
    """The pinning of small files' threads earns its place only while it saves a tenth."""
    files = _Published(lab, 2000, 16 * KIB)
    contenders = {"one core": files.staging(), "any core": files.staging(_UNPINNED)}
    yield files.race("2,000 x 16 KiB down, threads on one core over any", contenders, target=0.9)


def importing(lab):
    """So does keeping rich from being imported."""
    files = _Published(lab, 1, 16 * KIB)
    contenders = {"without rich": files.staging(), "with rich": files.staging(_WITH_RICH)}
    yield files.race("16 KiB down, without importing rich over with", contenders, target=0.9)


class _Published:
    """Files that tesferry has uploaded, so that even a multipart one has a digest."""

    def __init__(self, lab, count, size):
        self._lab, self._bucket = lab, lab.minio.new_bucket()
        self._directory = lab.scratch / self._bucket.name
        self._digests = make_files(self._directory, count, size)
        entry = {"url": self._bucket.url("d"), "path": f"/{self._bucket.name}", "type": "DIRECTORY"}
        self._task = save(lab.scratch / "task.json", {"inputs": [entry], "outputs": [entry]})
        self._command(_TESFERRY, "publish", {})()
        shutil.rmtree(self._directory)

    def staging(self, program=_TESFERRY, **settings):
        return self._command(program, "stage", settings)

    def race(self, name, contenders, target):
        return race(
            name,
            contenders,
            prepare=lambda: empty(self._directory),
            check=lambda: expect(digests_on_disk(self._directory), self._digests),
            rounds=self._lab.rounds,
            target=target,
        )

    def _command(self, program, verb, settings):
        scratch, config = self._lab.scratch, {"GenericS3": [self._bucket.entry(**settings)]}
        path = save(scratch / f"config-{'-'.join(settings)}.json", config)
        return command(*program, verb, self._task, "--work-dir", scratch, "--config", path)


def _evidence(report):
    return json.loads(report)["logs"][-1]["metadata"]["input_evidence"]
