"""An executor that outlives its turn swaps links and directories under the transfer service."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from tesferry import StorageError
from tests.support.ferry import read_tree, reasons, running_ferry, write_tree

NAMES = [f"f{n}" for n in range(20)]
SECRETS = dict.fromkeys(NAMES, b"secret")
ROUNDS = 25


@pytest.fixture
def outside(tmp_path):
    write_tree(tmp_path / "outside", SECRETS)
    return tmp_path / "outside"


@pytest.fixture
def ferry(tmp_path):
    (tmp_path / "share").mkdir()
    volume = {"HostBasePath": "/shared", "ContainerBasePath": str(tmp_path / "share")}
    config = {"SharedVolume": volume, "Transfer": {"Attempts": 1}}
    with running_ferry(config, tmp_path / "workspace") as ferry:
        yield ferry


@contextmanager
def swapping(path, target):
    """While this is open, `path` is by turns itself, a link to `target`, and a relative one."""
    ended, aside = threading.Event(), path.parent.parent / "aside"
    spellings = (target, os.path.relpath(target, path.parent))

    def swap():
        while not ended.is_set():
            for spelling in spellings:
                for step, *arguments in (
                    (os.rename, path, aside),
                    (os.symlink, spelling, path),
                    (ended.wait, 0.0002),
                    (os.unlink, path),
                    (os.rename, aside, path),
                    (ended.wait, 0.0002),
                ):
                    with suppress(OSError):  # The service changes these names too.
                        step(*arguments)

    with ThreadPoolExecutor(1) as executor:
        swapper = executor.submit(swap)
        try:
            yield
        finally:
            ended.set()
        swapper.result()


def rounds(until):
    """ROUNDS, and more while `until()` is false, since the swapping thread may have stalled."""
    yield from range(ROUNDS)
    deadline = time.monotonic() + 60
    while not until() and time.monotonic() < deadline:
        yield


@pytest.mark.parametrize("swapped", ["", "f0"], ids=["directory", "file"])
def test_publishing_never_reads_outside_the_workspace(ferry, outside, tmp_path, swapped):
    ferry.make({f"/job/out/{name}": b"output" for name in NAMES})
    outputs = [
        {"path": "/job/out", "url": "/shared/tree"},
        {"path": "/job/*/f0", "path_prefix": "/job", "url": "/shared/matches"},
        *({"path": "/job/out/f0", "url": f"/shared/single/{name}"} for name in NAMES),
    ]
    plan, published, refusals = ferry.plan(outputs=outputs), set(), set()

    with swapping(ferry.workspace / "job/out" / swapped, outside / swapped):
        for _ in rounds(until=lambda: published and "UNSAFE_PATH" in refusals):
            refusals.update(reasons(ferry.client.publish(plan, ferry.workspace)))
            published.update(read_tree(tmp_path / "share").values())

    assert published == {b"output"}
    assert "UNSAFE_PATH" in refusals
    assert read_tree(outside) == SECRETS


def test_publishing_never_writes_outside_the_shared_volume(ferry, outside, tmp_path):
    ferry.make({f"/out/{name}": b"output" for name in NAMES})
    (tmp_path / "share/r/out").mkdir(parents=True)
    plan = ferry.plan(outputs=[{"path": "/out", "type": "DIRECTORY", "url": "/shared/r/out"}])
    receipts = []

    with swapping(tmp_path / "share/r/out", outside):
        for _ in rounds(until=lambda: receipts):
            receipts.extend(ferry.client.publish(plan, ferry.workspace).proof.receipts)

    assert b"output" in read_tree(tmp_path / "share").values()
    assert read_tree(outside) == SECRETS


def test_staging_and_removal_never_touch_what_is_outside(ferry, outside):
    plan = ferry.plan(inputs=[{"path": f"/job/in/{name}", "content": "input"} for name in NAMES])

    with swapping(ferry.workspace / "job/in", outside):
        for _ in range(ROUNDS):
            with suppress(StorageError):
                ferry.client.stage(plan, ferry.workspace)
            with suppress(StorageError):
                ferry.client.remove_workspace(plan.task_id, ferry.workspace)

    assert read_tree(outside) == SECRETS
