import json
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.support.commands import storage
from tests.support.processes import BIN, background, free_ports
from tests.support.s3 import Bucket

SERVICES = ("planner", "transfer", "verifier")


@dataclass
class Site:
    """The three services' fixed addresses, and a bucket whose `results/` is a late mount."""

    bucket: Bucket
    config: Path
    workspace: Path
    addresses: dict = field(
        default_factory=lambda: {
            name: f"127.0.0.1:{port}" for name, port in zip(SERVICES, free_ports(3), strict=True)
        }
    )

    @contextmanager
    def serving(self, name):
        flags = ("--listen", self.addresses[name], "--config", self.config)
        with background(BIN / "tesferry", "serve", name, *flags, stderr=subprocess.PIPE) as process:
            assert json.loads(process.stderr.readline())["event"] == "serving"
            yield


@pytest.fixture
def site(late_mount, tmp_path):
    bucket, mount = late_mount
    route = {"Volume": "results", "Prefix": "results/", "Timeout": "60s"}
    config = {
        "GenericS3": [bucket.entry(MountedWrite=route)],
        "Kubernetes": storage(results=mount),
        "Transfer": {"WorkspaceRoots": [str(tmp_path)], "MountRoots": [str(mount)]},
        "Verifier": {"PollInterval": "200ms"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return Site(bucket, tmp_path / "config.json", tmp_path / "workspace")
