"""One task's outputs, verified by four replicas and by one. BENCH_OUTPUTS makes it smaller."""

import os
from contextlib import ExitStack

from bench.figures import command, race
from bench.files import KIB, make_files
from bench.services import served
from tesferry import Client
from tests.support.ferry import mounted_config
from tests.support.fleet import running_fleet
from tests.support.services import task_of

COUNT = int(os.environ.get("BENCH_OUTPUTS", 5000))


def replicas(lab):
    bucket, workspace, mount = lab.minio.new_bucket(), lab.scratch / "w", lab.scratch / "mount"
    make_files(workspace / "d", COUNT, KIB)
    mount.mkdir()
    config = mounted_config(bucket, write=mount) | {"Verifier": {"RequestsPerSecond": 100}}
    with served(config, lab.scratch) as client:
        plan = client.plan(task_of(outputs=[{"url": bucket.url("results/d"), "path": "/d/"}]))
        proof = client.publish(plan, workspace).check().proof
    export = ("--endpoint-url", lab.minio.endpoint, "cp", f"{mount}/*", bucket.url("results/"))
    command("s5cmd", *export)()

    def verifying(addresses):
        def verify():
            with Client(verifier=f"ipv4:{','.join(addresses)}") as client:  # As a new worker's is.
                assert client.verify(proof).check().verified_count == COUNT

        return verify

    with ExitStack() as running:
        fleets = (
            running_fleet(config, "--insecure", names=["verifier"], tcp=True) for _ in range(4)
        )
        addresses = [running.enter_context(fleet)["verifier"].address for fleet in fleets]
        yield race(
            f"Verifying {COUNT:,} outputs at 100 requests a second each: four verifiers over one",
            {"four": verifying(addresses), "one": verifying(addresses[:1])},
            rounds=min(lab.side_rounds, 2),
            target=0.35,
        )
