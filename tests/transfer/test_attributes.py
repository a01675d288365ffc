"""A file's time, execute bit and holes."""

import errno
import os
import time
from email.utils import formatdate

import pytest

from tesferry.limits import MIB
from tests.support.ferry import mounted_config, write_tree
from tests.support.ftp import ftp_server
from tests.support.processes import wait_until
from tests.support.proxy import answer, fault_proxy
from tests.transfer import stores

PAST = 1_600_000_000
KEEPERS = [
    stores.gcs,
    pytest.param(stores.azure, marks=pytest.mark.real),
    stores.mount,
    stores.direct_mount,
    stores.shared_volume,
    stores.ftp,
    stores.ftp_without_mlsd,
]


def attributes(path):
    return path.stat().st_mtime, path.stat().st_mode & 0o7777


@pytest.mark.parametrize("place", KEEPERS, indirect=True, ids=lambda store: store.__name__)
def test_the_time_and_the_execute_bit_survive_a_round_trip(place, start):
    services = start(place.config)
    services.make({"/out/x.bam": b"reads", "/out/x.bai": b"index", "/out/run.sh": b"#!/bin/sh"})
    for age, name in enumerate(["run.sh", "x.bai", "x.bam"]):
        os.utime(services.workspace / "out" / name, (0, PAST - age))
    (services.workspace / "out/run.sh").chmod(0o4700)

    services.publish({"path": "/out", "url": place.url("r"), "type": "DIRECTORY"}).check()
    services.stage({"url": place.url("r"), "path": "/in", "type": "DIRECTORY"}).check()

    assert {path.name: attributes(path) for path in (services.workspace / "in").iterdir()} == {
        "run.sh": (PAST, 0o777),
        "x.bai": (PAST - 1, 0o666),
        "x.bam": (PAST - 2, 0o666),
    }


def test_times_in_the_future_become_one_time_in_the_past(shared, mount):
    write_tree(mount, {"d/a": b"1", "d/b": b"2"})
    shared.make({"/out/f": b"3"})
    for path in (mount / "d/a", mount / "d/b", shared.workspace / "out/f"):
        os.utime(path, (0, time.time() + 10**6))

    shared.stage({"url": "/shared/d", "path": "/in"}).check()
    shared.publish({"path": "/out/f", "url": "/shared/f"}).check()

    a, b = ((shared.workspace / "in" / name).stat().st_mtime_ns for name in "ab")
    assert a == b <= (mount / "f").stat().st_mtime_ns <= time.time_ns()


def test_a_driver_that_keeps_no_times_still_takes_the_file(start, lab, mount, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOSYS, "no times here")

    services = start(mounted_config(lab, write=mount))
    services.make({"/out/f": b"1"})
    monkeypatch.setattr(os, "utime", refuse)

    services.publish({"path": "/out/f", "url": lab.url("results/f")}).check()

    assert (mount / "f").read_bytes() == b"1"


def test_without_mlst_an_ftp_server_shows_the_execute_bit_by_stat(start, mount):
    write_tree(mount, {"run.sh": b"1", "data": b"2"})
    (mount / "run.sh").chmod(0o744)
    services = start({})

    with ftp_server(mount, without=["MLST", "MLSD"]) as server:
        services.stage({"url": f"{server.endpoint}/", "path": "/in"}).check()

    modes = [attributes(services.workspace / "in" / name)[1] for name in ("run.sh", "data")]
    assert modes == [0o777, 0o666]


@pytest.mark.parametrize("reply", ["502 Not implemented.", "451 Local error."])
def test_an_ftp_server_that_refuses_attributes_still_takes_the_file(start, mount, reply):
    def rule(session, command, argument):
        return reply if command in ("MFMT", "MDTM", "MLST", "STAT", "SITE") else None

    services = start({"Transfer": {"Attempts": 1}})
    services.make({"/out/f": b"1"})
    (services.workspace / "out/f").chmod(0o755)
    with ftp_server(mount, rule=rule) as server:
        services.publish({"path": "/out/f", "url": f"{server.endpoint}/f"}).check()

    assert (mount / "f").read_bytes() == b"1"


@pytest.mark.parametrize("has_kernel_copy", [True, False])
@pytest.mark.parametrize("offsets", [(), (0,), (3 * MIB + 5, 6 * MIB), (8 * MIB - 4,)])
def test_a_sparse_file_stays_sparse_both_ways(shared, mount, monkeypatch, offsets, has_kernel_copy):
    if not has_kernel_copy:
        monkeypatch.delattr(os, "copy_file_range", raising=False)
    with (mount / "disk.img").open("wb") as file:
        file.truncate(8 * MIB)
        for offset in offsets:
            os.pwrite(file.fileno(), b"data", offset)

    shared.stage({"url": "/shared/disk.img", "path": "/in/f"}).check()
    shared.publish({"path": "/in/f", "url": "/shared/copy.img"}).check()

    for copy in (shared.workspace / "in/f", mount / "copy.img"):
        assert copy.stat().st_blocks * 512 < MIB
        assert copy.read_bytes() == (mount / "disk.img").read_bytes()


def test_a_server_whose_clock_is_ahead_gives_no_file_a_later_time_than_the_rest(start):
    def ahead(request):
        soon = int(time.time()) + 1
        if request.path == "/x.bam":
            wait_until(lambda: time.time() > soon)  # Its time is past once it has arrived.
        return answer(
            200, {"Last-Modified": formatdate(soon + (request.path != "/x.bam"), usegmt=True)}
        )

    services = start({})
    with fault_proxy("", ahead) as server:
        names = "x.bam", "x.bai"
        services.stage(*({"url": f"{server.endpoint}/{n}", "path": f"/{n}"} for n in names)).check()

    assert len({(services.workspace / name).stat().st_mtime_ns for name in names}) == 1
