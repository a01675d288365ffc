"""The input cache. BENCH_CACHE_MIB and BENCH_CACHE_TASKS make a smaller trial of it."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.figures import Figure, command, race
from bench.files import MIB, digests_on_disk, empty, expect, make_files, save
from bench.link import running_link
from bench.mounts import _xfs
from bench.services import served
from tesferry.v1.transfer_pb2 import CacheBinding, CacheUse
from tests.support.processes import BIN
from tests.support.services import task_of

SIZE = int(os.environ.get("BENCH_CACHE_MIB", 1024)) * MIB
TASKS = int(os.environ.get("BENCH_CACHE_TASKS", 50))
NAME = "000000.bin"
# Tasks on one machine: more at once would only need more disk.
AT_ONCE = 10
GIGABIT = 125_000_000
_S5CMD_SAMPLE = 3


def scatter(lab):
    """Each task is a process of its own, which starts, gets its private copy, and deletes it."""
    bucket, digests = _shared_input(lab)
    name = f"{TASKS} tasks that share {SIZE // MIB} MiB"
    with running_link(lab.minio.endpoint, GIGABIT) as link:
        config = save(lab.scratch / "config.json", _config(bucket, link.endpoint, lab.scratch))
        task = {"inputs": [{"url": bucket.url(NAME), "path": f"/in/{NAME}"}]}
        task = save(lab.scratch / "task.json", task)

        def ours(place):
            command(BIN / "tesferry", "stage", task, "--config", config, "--work-dir", place)()

        def s5cmd(place):
            copy = ("cp", bucket.url(NAME), f"{place}/in/{NAME}")
            command("s5cmd", "--endpoint-url", link.endpoint, *copy)()

        seconds = {"tesferry": [_time_tasks(ours, TASKS, lab.scratch, digests)]}
        fetched = link.carried / SIZE
        # The link is the bound, so s5cmd's time is in proportion to its number of tasks.
        sample = TASKS if lab.all_peers else min(TASKS, _S5CMD_SAMPLE)
        seconds["s5cmd"] = [_time_tasks(s5cmd, sample, lab.scratch, digests) * TASKS / sample]
    yield Figure(f"{name}: bytes from the store, over the file's size", [fetched], 1.05)
    yield Figure(
        f"{name} at 1 Gbit/s: total time, with a copy each",
        [seconds["tesferry"][0] / seconds["s5cmd"][0]],
        0.1,
        seconds=seconds,
        note=f"s5cmd scaled from {sample} tasks" * (sample < TASKS),
    )


def cached(lab):
    bucket, digests = _shared_input(lab)
    yield _hit(lab, bucket, digests, lab.scratch, "COPIED", 0.5)
    yield _hit(lab, bucket, digests, lab.scratch, "BOUND", 0.05)
    with _xfs(lab.scratch) as xfs:
        yield _hit(lab, bucket, digests, xfs, "CLONED", 0.05)


def _hit(lab, bucket, digests, disk, use, target):
    config, workspace = _config(bucket, lab.minio.endpoint, disk), disk / "workspace"
    if use == "BOUND":
        config["Transfer"]["Cache"]["BindPrefixes"] = [bucket.url()]
    task = task_of(inputs=[{"url": bucket.url(NAME), "path": f"/in/{NAME}"}])
    with served(config, lab.scratch) as client:
        plan, uses, places = client.plan(task, can_bind=True), [], []

        def ours():
            staging = client.stage(
                plan,
                workspace,
                watch=lambda response: uses.extend(each.cache for each in response.results),
                cache_binding=CacheBinding.CACHE_BINDING_CACHED_FILES,
            ).check()
            places.extend(os.path.dirname(bind.source) for bind in staging.summary.binds)

        def check():
            place = Path(places.pop()) if places else workspace / "in"
            expect(digests_on_disk(place), digests)

        ours()
        check()
        copy = ("cp", bucket.url(NAME), f"{workspace}/in/{NAME}")
        figure = race(
            f"A cached input of {SIZE // MIB} MiB, {use.lower()}, start-up aside",
            {
                "tesferry": ours,
                "s5cmd": command("s5cmd", "--endpoint-url", lab.minio.endpoint, *copy),
            },
            prepare=lambda: empty(workspace),
            check=check,
            rounds=lab.rounds,
            target=target,
        )
    assert set(uses[1:]) == {CacheUse.Value(f"CACHE_USE_{use}")}, uses
    for directory in (workspace, disk / "cache"):
        shutil.rmtree(directory)
    return figure


def _shared_input(lab):
    bucket, directory = lab.minio.new_bucket(), lab.scratch / "source"
    digests = make_files(directory, 1, SIZE)
    command("s5cmd", "--endpoint-url", lab.minio.endpoint, "cp", directory / NAME, bucket.url())()
    shutil.rmtree(directory)
    return bucket, digests


def _config(bucket, endpoint, disk):
    cache = {"Directory": str(disk / "cache"), "MaxGiB": 2 * SIZE / 2**30}
    return {"GenericS3": [bucket.entry(Endpoint=endpoint)], "Transfer": {"Cache": cache}}


def _time_tasks(fetch, count, scratch, digests):
    """Every file's size is checked. The first and last are hashed once the clock stops."""
    kept = {0, count - 1}

    def run(number):
        fetch(place := scratch / f"task-{number}")
        assert (place / "in" / NAME).stat().st_size == SIZE
        if number not in kept:
            shutil.rmtree(place)

    os.sync()
    started = time.perf_counter()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(run, range(count)))
    seconds = time.perf_counter() - started
    for number in kept:
        expect(digests_on_disk(scratch / f"task-{number}/in"), digests)
        shutil.rmtree(scratch / f"task-{number}")
    return seconds
