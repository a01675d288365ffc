"""What a task's Pods get of the GCS, AzureBlob and DRS entries."""

import json

import pytest

from tesferry.config import parse_config, with_keys
from tesferry_kube.manifests import Manifests
from tesferry_kube.sidecar import frozen_config
from tesferry_planner.controller.submissions import prepare
from tests.planner_cluster.test_manifests import document
from tests.support.services import config_of, task_of

STORES = {
    "GCS": [{"Bucket": "lab", "Credentials": "CANARY"}],
    "AzureBlob": [
        {"Account": "lab", "Key": "CANARY"},
        {"Account": "lab", "Container": "data", "SAS": "sv=1&sig=CANARY"},
    ],
    "DRS": [{"Host": "drs.example.org", "Token": "CANARY"}],
}


@pytest.mark.parametrize("layout", ["single", "split"])
def test_the_sidecar_gets_its_keys_from_the_keys_secret_alone(layout, tmp_path, monkeypatch):
    config = config_of(document(Layout=layout) | STORES)
    submission = prepare(task_of(inputs=[{"url": "gs://lab/f", "path": "/in/f"}]), config)
    frozen = frozen_config(submission.config, submission.plan)

    assert "CANARY" not in f"{submission}{Manifests(submission).worker_job()}{frozen}"

    (tmp_path / "keys").write_text(json.dumps(STORES))
    monkeypatch.setenv("TESFERRY_KEYS_FILE", str(tmp_path / "keys"))
    sidecar = parse_config(frozen)
    for section in ("gcs", "azure_blob", "drs"):
        assert list(map(with_keys, getattr(sidecar, section))) == list(getattr(config, section))
