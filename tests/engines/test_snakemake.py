import json
import shutil
import signal

import pytest

from tests.engines.install import python_environment
from tests.engines.lab import WORKFLOWS
from tests.support.s3 import KEY, REGION, SECRET
from tests.support.tes import new_key

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

# The plugin has no setting for the 40 seconds that it waits before its first poll.
SNAKEMAKE = """
import snakemake.cli, snakemake_executor_plugin_tes as plugin
plugin.common_settings.init_seconds_before_status_checks = 0
snakemake.cli.main()
"""


@pytest.fixture(scope="module")
def snakemake():
    return python_environment("snakemake")


def test_snakemake_scatters_fails_and_cancels(snakemake, store, lab):
    bucket = store.new_bucket()
    bucket.put("run/data/fruit.txt", b"pear\napple\npear\nfig\n")
    shutil.copy(WORKFLOWS / "Snakefile", lab.share)
    (lab.share / "funnel.log").touch()
    tes = lab.start_gateway(image=snakemake)

    def make(rule):
        command = [
            *(snakemake / "bin/python", "-c", SNAKEMAKE, rule, "--jobs", "2"),
            *("--executor", "tes", "--tes-url", tes.url),
            *("--default-storage-provider", "s3", "--default-storage-prefix", bucket.url("run")),
            *("--storage-s3-endpoint-url", store.endpoint, "--storage-s3-region", REGION),
            *("--storage-s3-access-key", KEY, "--storage-s3-secret-key", SECRET),
            *("--seconds-between-status-checks", "1"),
            # Each job starts by installing the storage plugin, which this image already has.
            *("--precommand", "pip() { :; }"),
        ]
        variables = {"SNAKEMAKE_TES_TOKEN": tes.key, "GITHUB_WORKSPACE": str(lab.share)}
        return lab.run(command, variables | {"PYTHONDONTWRITEBYTECODE": ""})

    assert make("report").wait() == 0, [task["logs"] for task in lab.tasks()]
    assert lab.final_states() == {"COMPLETE": 3}
    assert bucket.get("run/report.txt") == b"apple\nfig\npear\n4\n"
    assert (lab.share / "logs/report #1.log").read_text() == "reported\n"
    published = lab.tasks()[0]["logs"][0]["outputs"]
    assert [output["path"] for output in published] == ["/tmp/logs/report #1.log"]

    run = make("fail")
    assert run.wait() != 0
    assert "Error in rule fail" in run.output
    assert "no such luck" in lab.tasks()[0]["logs"][0]["logs"][0]["stderr"]

    run = make("hang")
    lab.wait_while(run, lambda: tes.list(state="RUNNING")["tasks"])
    run.process.send_signal(signal.SIGINT)
    assert lab.final_states() == {"COMPLETE": 3, "EXECUTOR_ERROR": 1, "CANCELED": 1}

    admin = tes.using(key=new_key("root", "--admin", "--config", lab.config))
    assert SECRET in json.dumps(lab.tasks())
    seen_by_admin = json.dumps(admin.list(view="FULL"))
    assert "no such luck" in seen_by_admin
    assert SECRET not in seen_by_admin
    assert tes.key not in seen_by_admin
