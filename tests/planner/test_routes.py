from pathlib import Path

import pytest

from tesferry import InvalidError
from tesferry.config import load_config
from tesferry.v1.config_pb2 import PublishMode, StageMode, VerifyLevel
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import S3ReadMount, S3WriteMount
from tesferry_planner.service import PlannerService
from tests.planner.entries import storage
from tests.support.services import client_of, config_of, task_of

ROOT = {"name": "v", "mountPath": "/mnt/root"}
A = {"name": "v", "mountPath": "/mnt/a", "subPath": "a"}
B = {"name": "v", "mountPath": "/mnt/b", "subPath": "b"}
EXPRESSION = {"name": "v", "mountPath": "/mnt/pod", "subPathExpr": "$(POD)"}


def reading(*mounts, **setting):
    entry = {"Bucket": "lab", "MountedRead": {"Volume": "v", **setting}}
    return {"GenericS3": [entry], "Kubernetes": storage(*mounts)}


def writing(*mounts, claims=None, **setting):
    """One write route for each mount, each to a bucket of its own."""
    entries = [
        {
            "Bucket": f"lab-{index}",
            "MountedWrite": {"Volume": mount["name"], "SubPath": mount.get("subPath", "")}
            | setting,
        }
        for index, mount in enumerate(mounts)
    ]
    return {"GenericS3": entries, "Kubernetes": storage(*mounts, **claims or {})}


def test_the_example_config_gives_routes_without_credentials():
    config = load_config(Path(__file__).parents[1] / "data/mounted-io.yaml")
    with client_of(PlannerService(config)) as client:
        planned = client.plan(task_of())
    store = {"endpoint": "https://s3.example.org", "bucket": "analysis-data"}
    assert planned.s3_read_mounts == [
        S3ReadMount(
            **store, prefix="genomes/", root="/mnt/reference", stage=StageMode.STAGE_MODE_COPY
        )
    ]
    assert planned.s3_write_mounts == [
        S3WriteMount(
            **store,
            prefix="results/",
            root="/mnt/results",
            timeout={"seconds": 2700},
            verify=VerifyLevel.VERIFY_LEVEL_CONTENT,
            publish=PublishMode.PUBLISH_MODE_RENAME,
        )
    ]
    assert b"storage-" not in planned.SerializeToString()


@pytest.mark.parametrize(
    ("config", "root"),
    [
        (reading(A), "/mnt/a"),
        (reading(EXPRESSION), "/mnt/pod"),
        (reading(ROOT, A, B, SubPath="b"), "/mnt/b"),
        (reading(EXPRESSION, A, ROOT, SubPath=""), "/mnt/root"),
    ],
)
def test_sub_path_selects_one_mount(plan, config, root):
    assert plan(config).s3_read_mounts[0].root == root


@pytest.mark.parametrize(
    ("config", "key", "complaint"),
    [
        (reading(A, B), "SubPath", 'one of "a", "b"'),
        (reading(A, EXPRESSION), "SubPath", "has 2 mounts"),
        (reading(A, SubPath=""), "SubPath", "no mount"),
        (reading(A, SubPath="a/"), "SubPath", "no mount"),
        (reading(EXPRESSION, SubPath=""), "SubPath", "subPathExpr"),
        (reading(EXPRESSION, SubPath="$(POD)"), "SubPath", "subPathExpr"),
        (reading(A, B | {"subPath": "a"}, SubPath="a"), "SubPath", "ambiguous"),
        (reading(A, Volume="w"), "Volume", 'Use one of "v"'),
        (reading() | {"Kubernetes": storage(v={"claimName": "c"})}, "Volume", "not mounted"),
        (reading(A, Prefix="s3://lab/a"), "Prefix", "relative to the bucket"),
        (reading(A, Prefix="a/../b"), "Prefix", "relative to the bucket"),
        (reading(A, WorkerMount="a"), "WorkerMount", "also set SubPath"),
    ],
)
def test_a_read_route_without_one_clear_mount_is_refused(refusal, config, key, complaint):
    assert complaint in refusal(config)[f"GenericS3[0].MountedRead.{key}"]


@pytest.mark.parametrize(("written", "prefix"), [("", ""), ("/", ""), ("a", "a/"), ("a/", "a/")])
def test_a_prefix_is_empty_or_ends_in_a_slash(plan, written, prefix):
    assert plan(reading(A, Prefix=written)).s3_read_mounts[0].prefix == prefix


def test_separate_views_of_a_claim_are_writable_for_three_hours(plan):
    routes = plan(writing(A, B | {"mountPath": "/mnt/a2", "subPath": "a2"})).s3_write_mounts
    assert [route.timeout.seconds for route in routes] == [3 * 3600] * 2


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (writing(A | {"readOnly": True}), "volumeMounts[0] is read-only"),
        (writing(A, claims={"v": {"claimName": "c", "readOnly": True}}), "volumes[0] is read-only"),
        (writing(A, Timeout="0s"), "must be positive"),
        (writing(A, Timeout="-1s"), "must be positive"),
        (writing(A, WorkerMount="a"), "Set Volume"),
        (writing(A, {"name": "w", "mountPath": "/mnt/a/w"}), "the root of GenericS3[0]"),
        (writing(A, ROOT), "view of the claim"),
        (writing(A, B | {"subPath": "a/b"}), "view of the claim"),
        (writing(A, ROOT | {"name": "w"}, claims={"w": {"claimName": "v"}}), "view of the claim"),
    ],
)
def test_an_unsafe_write_route_is_refused(refusal, config, complaint):
    (message,) = refusal(config).values()
    assert complaint in message


@pytest.mark.parametrize("mode", ["ReadWriteMany", "ReadOnlyMany"])
def test_a_claim_template_implies_a_volume_that_its_modes_may_make_read_only(plan, refusal, mode):
    config = writing(ROOT)
    template = {"metadata": {"name": "v"}, "spec": {"accessModes": [mode]}}
    config["Kubernetes"]["Storage"] |= {"volumes": [], "volumeClaimTemplates": [template]}
    if mode == "ReadOnlyMany":
        assert "volumeClaimTemplates[0] is read-only" in str(refusal(config))
    else:
        assert plan(config).s3_write_mounts[0].root == "/mnt/root"


def test_a_disabled_entry_is_not_even_checked(plan):
    config = reading(Volume="unknown")
    config["GenericS3"][0]["Disabled"] = True
    assert not plan(config).s3_read_mounts


def test_a_route_needs_a_bucket_of_its_own(refusal):
    config = reading(A)
    (entry,) = config["GenericS3"]
    config["GenericS3"] += [entry, entry | {"Bucket": ""}]
    problems = refusal(config)
    assert "Keep one" in problems["GenericS3[1].MountedRead"]
    assert "Set Bucket" in problems["GenericS3[2].MountedRead"]


def test_a_route_behind_another_endpoint_is_left_out_with_a_warning(plan):
    config = reading(A)
    config["GenericS3"].insert(0, {"Bucket": "lab", "Endpoint": "s3.example.org"})
    planned = plan(config)
    assert not planned.s3_read_mounts
    assert planned.warnings[0].startswith("GenericS3[1].MountedRead: never applies")


@pytest.mark.parametrize(
    ("change", "field", "complaint"),
    [
        ({"volumeMounts": [A | {"subpth": "a"}]}, "volumeMounts[0].subpth", "mean subPath?"),
        ({"volumeMounts": [A | {"readOnly": "no"}]}, "volumeMounts[0].readOnly", "true or false"),
        ({"volumeMounts": [A | {"mountPath": "mnt"}]}, "volumeMounts[0].mountPath", "absolute"),
        ({"volumeMounts": [A | {"mountPath": "/"}]}, "volumeMounts[0].mountPath", "below /"),
        ({"volumeMounts": [A | {"mountPath": "/{{.TaskId}}"}]}, "volumeMounts[0].mountPath", "fix"),
        ({"volumeMounts": [A | {"subPath": "../a"}]}, "volumeMounts[0].subPath", "relative"),
        ({"volumeMounts": [A | EXPRESSION]}, "volumeMounts[0]", "both"),
        ({"volumeMounts": [A | {"name": "w"}]}, "volumeMounts[0].name", "not a volume"),
        ({"volumes": [{"name": "v", "nfs": {}}]}, "volumes[0].nfs", "persistentVolumeClaim"),
        ({"volumes": [{"name": "v"}]}, "volumes[0].persistentVolumeClaim.claimName", "missing"),
        (
            {"volumeClaimTemplates": [{"metadata": {"name": "v"}}]},
            "volumeClaimTemplates[0]",
            "same",
        ),
        ({"volumeClaimTemplates": [{}]}, "volumeClaimTemplates[0]", "cannot name a volume"),
        ({"WorkspaceVolume": "w"}, "WorkspaceVolume", "not a volume"),
    ],
)
def test_native_objects_are_decoded_strictly(refusal, change, field, complaint):
    config = reading(A)
    config["Kubernetes"]["Storage"] |= change
    assert complaint in refusal(config)[f"Kubernetes.Storage.{field}"]


@pytest.mark.parametrize(
    "config", [reading(A, B), {"Kubernetes": {"ForbiddenPathPrefixes": ["a"]}}]
)
def test_a_bad_config_stops_start_up(config):
    with pytest.raises(InvalidError) as caught:
        PlannerService(config_of(config))
    assert caught.value.reason == Reason.REASON_INVALID_CONFIG
