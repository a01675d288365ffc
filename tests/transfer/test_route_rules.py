"""Which route a file takes, and what that route needs of the bucket."""

import pytest

from tests.support.ferry import mounted_config, read_tree, reasons, write_tree
from tests.support.proxy import answer, fault_proxy


def test_only_an_output_that_misses_the_mount_needs_upload_permission(start, lab, mount):
    config = mounted_config(lab, write=mount)
    with fault_proxy(lab.server.endpoint) as proxy:
        proxy.rule = lambda request: None if request.method == "HEAD" else answer(403)
        config["GenericS3"][0]["Endpoint"] = proxy.endpoint
        ferry = start(config)
        ferry.make({"/out/f": b"new"})

        proof = ferry.publish({"path": "/out/f", "url": lab.url("results/f")}).check().proof
        lab.put("results/f", (mount / "f").read_bytes())  # The driver's export.
        assert ferry.client.verify(proof).complete
        assert {request.method for request in proxy.requests} == {"HEAD"}

        elsewhere = ferry.publish({"path": "/out/f", "url": lab.url("other/f")})
        assert reasons(elsewhere) == ["ACCESS_DENIED"]


@pytest.mark.parametrize("change", ["endpoint", "bucket", "no route"])
def test_a_write_mount_is_used_only_if_the_plan_names_the_exact_store(start, lab, mount, change):
    ferry = start(mounted_config(lab, write=mount))
    ferry.make({"/out/f": b"new"})
    plan = ferry.plan(outputs=[{"path": "/out/f", "url": lab.url("results/f")}])
    if change == "no route":
        del plan.s3_write_mounts[:]
    else:
        setattr(plan.s3_write_mounts[0], change, "another")

    ferry.client.publish(plan, ferry.workspace).check()

    assert (read_tree(mount), lab.contents()) == ({}, {"results/f": b"new"})


def test_the_execute_bit_survives_both_mounts(start, lab, mount, tmp_path):
    write_tree(mount, {"t.sh": b"#!/bin/sh"})
    (mount / "t.sh").chmod(0o755)
    (tmp_path / "results").mkdir()
    ferry = start(mounted_config(lab, read=mount, write=tmp_path / "results"))

    ferry.stage({"url": lab.url("ref/t.sh"), "path": "/job/t.sh"}).check()
    ferry.publish({"path": "/job/t.sh", "url": lab.url("results/t.sh")}).check()

    assert (ferry.workspace / "job/t.sh").stat().st_mode & 0o777 == 0o777
    assert (tmp_path / "results/t.sh").stat().st_mode & 0o777 == 0o755


def test_a_missing_bucket_fails_and_is_not_created(start, moto):
    ferry = start({"GenericS3": [moto.entry()]})
    ferry.make({"/out/f": b"new"})

    publication = ferry.publish({"path": "/out/f", "url": "s3://never-made/f"})

    assert reasons(publication) == ["NOT_FOUND"]
    assert "never-made" not in [each["Name"] for each in moto.client.list_buckets()["Buckets"]]
