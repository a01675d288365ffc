import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.s3 import KEY, REGION, SECRET

pytestmark = pytest.mark.real


@pytest.mark.timeout(400)
def test_snakemake_runs_three_rules_to_the_right_bytes(start, engines, minio, tmp_path):
    bucket = minio.new_bucket()
    bucket.put("run/data/fruit.txt", b"pear\napple\npear\nfig\n")
    project = shutil.copytree(Path(__file__).parent / "workflow", tmp_path / "project")
    aws = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": REGION}
    variables = aws | {"PATH": f"{engines.directory}/bin:/usr/bin:/bin", "USER": "snakemake"}
    tes = start(
        {"SharedVolume": {"HostBasePath": str(project), "ContainerBasePath": str(project)}},
        "--share-net",
        *(
            word
            for path in (engines.directory, sys.base_prefix)
            for word in ("--ro-bind", path, path)
        ),
        *(word for pair in variables.items() for word in ("--setenv", *pair)),
    )

    done = subprocess.run(
        [
            *(engines.python, "-m", "snakemake", "--jobs", "2"),
            *("--executor", "tes", "--tes-url", tes.url),
            *("--default-storage-provider", "s3", "--default-storage-prefix", bucket.url("run")),
            *("--storage-s3-endpoint-url", minio.endpoint),
            *("--storage-s3-access-key", KEY, "--storage-s3-secret-key", SECRET),
            *("--seconds-between-status-checks", "1"),
            # Each job starts by installing the storage plugin, which this image already has.
            *("--precommand", "pip() { :; }"),
        ],
        cwd=project,
        env={"HOME": os.environ["HOME"]} | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )

    tasks = tes.list(view="FULL")["tasks"]
    assert done.returncode == 0, (done.stderr, [task["logs"] for task in tasks])
    assert [task["state"] for task in tasks] == ["COMPLETE"] * 3
    assert bucket.get("run/results/report.txt") == b"apple\nfig\npear\n4\n"
    assert (project / "logs/report #1.log").read_text() == "reported\n"
    assert [output["path"] for output in tasks[-1]["logs"][0]["outputs"]] == [
        "/tmp/logs/report #1.log"
    ]
