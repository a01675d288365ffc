from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import DescriptorProto
from prometheus_client import REGISTRY

from tesferry import limits, parse_task
from tesferry.documents.versions import check_plan_version
from tesferry.v1.config_pb2 import (
    Config,
    MissingOutputs,
    MountedRead,
    MountedWrite,
    PublishMode,
    StageMode,
    VerifyLevel,
)
from tesferry.v1.plan_pb2 import S3ReadMount, S3WriteMount, StoragePlan
from tesferry.v1.planner_pb2 import PlanRequest
from tesferry.v1.planner_pb2_grpc import PlannerStub
from tesferry.v1.task_pb2 import DIRECTORY, FILE
from tesferry_planner.service import PlannerService
from tests.planner.conftest import SHARED
from tests.planner.entries import mounted, source
from tests.support.services import client_of, config_of, serving, task_of

TESTS = Path(__file__).parents[1]
STAGED = "/var/lib/cwl/stg1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed"
ENGINES = {
    "cwl-tes": [
        "/kQzTmw",
        f"{STAGED}/lane one.txt",
        f"{STAGED}/lane one.txt.idx",
        "/var/lib/cwl/stg7c9e6679-7425-40de-944b-e07fc1f90ae7/note.txt",
    ],
    "nextflow": ["/job", "/lab-work/nf/tmp/5e/0b77d2/bin/distinct"],
    "pulsar": ["/pulsar_staging"],
    "py-tes": "/handoff /inputs/reads.txt /inputs/skip.txt /logs/second.err /outputs "
    "/settings.ini".split(),
    "snakemake": [
        "/tmp/data/lane #1.txt",
        *"/tmp/logs /tmp/panel /tmp/results /tmp/run_snakemake.sh".split(),
    ],
}


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engines_task_is_planned_without_a_warning(engine):
    task = parse_task((TESTS / f"data/engines/{engine}.json").read_bytes())
    task.id = engine
    with client_of(PlannerService(config_of(SHARED))) as client:
        planned = client.plan(task)
    assert (planned.version, mounted(planned), planned.warnings) == (4, ENGINES[engine], [])


def test_twenty_thousand_long_urls_cross_grpc_both_ways(plan):
    inputs = [source(f"/in/{n}", f"https://example.org/{n}?s={'x' * 600}") for n in range(20_000)]
    planned = plan(inputs=inputs)
    assert planned.ByteSize() > 12 * limits.MIB
    assert [entry.url for entry in planned.inputs] == [entry["url"] for entry in inputs]
    assert len(planned.mounts) == 20_000


def test_a_task_that_was_cut_short_is_not_planned():
    with serving(PlannerService(Config())) as address, grpc.insecure_channel(address) as channel:
        responses = PlannerStub(channel).Plan(iter([PlanRequest(task=task_of(), more=True)]))
        with pytest.raises(grpc.RpcError) as caught:
            next(responses)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_plans_are_counted_by_outcome(plan, refusal):
    def counts():
        name = "tesferry_planner_plans_total"
        outcomes = ("planned", "refused")
        return [REGISTRY.get_sample_value(name, {"outcome": each}) or 0 for each in outcomes]

    planned, refused = counts()
    plan()
    plan()
    refusal(id="")
    assert counts() == [planned + 2, refused + 1]


@pytest.mark.parametrize("message", [MountedRead, MountedWrite, S3ReadMount, S3WriteMount])
def test_worker_mount_stays_reserved(message):
    described = DescriptorProto()
    message.DESCRIPTOR.CopyToProto(described)
    assert described.reserved_name == ["WorkerMount"]
    assert [(each.start, each.end) for each in described.reserved_range] == [(1, 2)]


def test_a_stored_version_4_plan_still_opens():
    stored = StoragePlan.FromString((TESTS / "golden/plan-v4.binpb").read_bytes())
    check_plan_version(stored)
    assert stored.warnings.pop().startswith('volumes[0]: the mount at "/data"')
    store = {"endpoint": "https://s3.example.org", "bucket": "lab"}
    causes = {
        "/data": ["volumes[0]", "inputs[1].path"],
        "/logs/stderr": ["executors[0].stderr"],
        "/settings.ini": ["inputs[2].path"],
        "/tes/output": ["outputs[0].path", "outputs[1].path"],
    }
    assert stored == StoragePlan(
        version=4,
        task_id="golden-1",
        s3_read_mounts=[
            S3ReadMount(
                **store, prefix="genomes/", root="/mnt/reference", stage=StageMode.STAGE_MODE_BIND
            )
        ],
        s3_write_mounts=[
            S3WriteMount(
                **store,
                prefix="results/",
                root="/mnt/results",
                timeout={"seconds": 2700},
                verify=VerifyLevel.VERIFY_LEVEL_SIZE,
                publish=PublishMode.PUBLISH_MODE_DIRECT,
            )
        ],
        inputs=[
            {"path": "/ref/hg38.fa", "url": "s3://lab/genomes/hg38.fa", "type": FILE},
            {"index": 1, "path": "/data/reads", "url": "s3://lab/reads/", "type": DIRECTORY},
            {"index": 2, "path": "/settings.ini", "content": "depth=2\n"},
        ],
        outputs=[
            {
                "path": "/tes/output/*.vcf",
                "url": "s3://lab/results/run/",
                "path_prefix": "/tes/output",
            },
            {
                "index": 1,
                "path": "/tes/output/report.html",
                "url": "https://example.org/report",
                "type": FILE,
            },
        ],
        mounts=[{"path": path, "sub_path": path[1:], "causes": causes[path]} for path in causes],
        binds=[
            {
                "path": "/ref/hg38.fa",
                "source": "/mnt/reference/hg38.fa",
                "volume": "reference",
                "sub_path": "v2/hg38.fa",
            }
        ],
        directories=["/data", "/logs", "/tes/output"],
        empty_files=["/logs/stderr"],
        missing_outputs=MissingOutputs.MISSING_OUTPUTS_WARN,
    )
