"""Another writer changes a source or a destination in the middle of a transfer."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tesferry.limits import MIB
from tests.support.ferry import mounted_config, reasons, running_ferry, write_tree
from tests.support.proxy import answer, edit

SIZE = 5 * MIB + 1


def test_an_output_that_is_rewritten_between_its_parts_is_never_mixed(
    bucket, relay, open_uploads, tmp_path
):
    first_part_sent, rewritten = threading.Event(), threading.Event()

    def rewrite_before_the_second_part(request):
        if request.query.get("partNumber") == "1":
            return lambda exchange: (edit()(exchange), first_part_sent.set())
        if request.query.get("partNumber") == "2" and not rewritten.is_set():
            first_part_sent.wait(60)
            with (tmp_path / "out/f").open("r+b") as file:
                file.write(b"b" * SIZE)
            rewritten.set()
            return answer(500)
        return None

    relay.rule = rewrite_before_the_second_part
    with running_ferry(relay.config, tmp_path) as ferry:
        ferry.make({"/out/f": b"a" * SIZE})
        publication = ferry.publish({"path": "/out/f", "url": bucket.url("f")})

    assert rewritten.is_set()
    stored = {key: set(data) for key, data in bucket.contents().items()}
    assert (reasons(publication), stored) in ((["SOURCE_CHANGED"], {}), ([], {"f": set(b"b")}))
    assert open_uploads() == []


def test_two_tasks_that_upload_one_key_leave_one_whole_object(bucket, relay, tmp_path):
    versions = {"one": b"1" * SIZE, "two": b"2" * SIZE}
    both_have_begun = threading.Barrier(2, timeout=60)

    def interleave(request):
        if request.query.get("partNumber") == "1":
            both_have_begun.wait()

    def publish(name):
        write_tree(tmp_path / name, {"out/f": versions[name]})
        plan = ferry.plan(id=name, outputs=[{"path": "/out/f", "url": bucket.url("f")}])
        ferry.client.publish(plan, tmp_path / name).check()

    relay.rule = interleave
    with running_ferry(relay.config, tmp_path) as ferry, ThreadPoolExecutor(2) as tasks:
        list(tasks.map(publish, versions))

    assert bucket.get("f") in versions.values()


def test_of_two_tasks_that_write_one_key_on_a_mount_only_the_exported_one_completes(moto, tmp_path):
    bucket, proofs = moto.new_bucket(), []
    config = mounted_config(bucket, write=tmp_path, Timeout="300ms")
    with running_ferry(config, tmp_path / "workspace") as ferry:
        for name in ("one", "two"):
            ferry.make({"/out/f": name.encode()})
            output = {"path": "/out/f", "url": bucket.url("results/f")}
            proofs.append(ferry.publish(output, id=name).proof)
        bucket.put("results/f", (tmp_path / "f").read_bytes())

        assert [ferry.client.verify(proof).complete for proof in proofs] == [False, True]
