"""A Funnel operator's config, unchanged."""

from pathlib import Path

import pytest
import yaml
from structlog.testing import capture_logs

from tesferry import InvalidError
from tesferry.config import load_config, parse_config
from tesferry_planner.planning.plan import plan_task
from tests.support.services import task_of

FUNNEL = Path(__file__).with_name("funnel.yaml")


def test_its_routes_are_planned():
    (route,) = plan_task(task_of(), load_config(FUNNEL)).s3_write_mounts
    assert (route.bucket, route.root, route.timeout.seconds) == ("lab", "/mnt/lab", 2700)


def test_each_ignored_section_is_named_and_no_value_is():
    with capture_logs() as logs:
        load_config(FUNNEL)
    (warning,) = logs
    sections = {key for key in warning["keys"] if "." not in key}
    assert sections == set(yaml.safe_load(FUNNEL.read_text())) - {
        "Worker",
        "Kubernetes",
        "GenericS3",
    }
    inner = {"Worker.LeaveWorkDir", "Kubernetes.NodeSelector", "GenericS3[1].AccountID"}
    assert inner <= set(warning["keys"])
    assert "CANARY" not in str(warning)


def test_a_mistyped_key_beside_funnels_own_is_still_refused():
    with pytest.raises(InvalidError, match=r"^Worker\.WorkDri: .* Did you mean WorkDir\?$"):
        parse_config(FUNNEL.read_bytes().replace(b"WorkDir: ./", b"WorkDri: ./"))
