import os
from contextlib import ExitStack

import pytest

from tesferry import InvalidError, StorageError
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import StoragePlan
from tesferry_transfer.service import TransferService
from tests.support.ferry import read_tree, write_tree
from tests.support.services import client_of, config_of


def plan_of(**fields):
    return StoragePlan(version=4, task_id="t", inputs=[{"path": "/f", "content": "1"}], **fields)


@pytest.fixture
def on_network():
    with ExitStack() as running:
        yield lambda **settings: running.enter_context(
            client_of(TransferService(config_of({"Transfer": settings}), on_network=True))
        )


def refusal(call, *arguments):
    with pytest.raises(InvalidError) as caught:
        call(*arguments)
    return Reason.Name(caught.value.reason).removeprefix("REASON_"), str(caught.value)


@pytest.mark.parametrize("version", [0, 3, 5])
def test_a_plan_of_another_version_is_refused_with_what_to_do(shared, version):
    for call in (shared.client.stage, shared.client.publish):
        reason, message = refusal(call, StoragePlan(version=version), shared.workspace)

        assert reason == "UNSUPPORTED_VERSION"
        assert "plan the task again" in message


def test_a_plan_with_a_climbing_path_is_refused(shared):
    plan = plan_of(directories=["/a/../../x"])

    assert refusal(shared.client.stage, plan, shared.workspace)[0] == "INVALID_REQUEST"


def test_removal_follows_no_link_and_can_be_repeated(shared, secret):
    shared.make({"/a/b/c": b"1", "/locked/f": b"2"})
    (shared.workspace / "a/out").symlink_to(secret.parent)
    (shared.workspace / "locked").chmod(0o500)

    for _ in range(2):
        shared.client.remove_workspace("t", shared.workspace)

    assert not shared.workspace.exists()
    assert secret.read_bytes() == b"secret"


def test_removal_copes_with_a_tree_deeper_than_any_path(shared):
    fd = os.open(shared.workspace, os.O_RDONLY)
    for _ in range(3000):
        os.mkdir("d", dir_fd=fd)
        fd, parent = os.open("d", os.O_RDONLY, dir_fd=fd), fd
        os.close(parent)
    os.close(fd)

    shared.client.remove_workspace("t", shared.workspace)

    assert not shared.workspace.exists()


def test_a_service_on_the_network_needs_a_list_of_workspaces(on_network, tmp_path):
    reason, message = refusal(on_network().stage, plan_of(), tmp_path / "w")

    assert reason == "NOT_CONFIGURED"
    assert "Transfer.WorkspaceRoots" in message


def test_workspaces_must_lie_strictly_below_a_listed_directory(on_network, mount, tmp_path):
    client = on_network(WorkspaceRoots=[str(mount)])

    client.stage(plan_of(), mount / "tasks/1").check()

    assert read_tree(mount) == {"tasks/1/f": b"1"}
    for outside in (mount, f"{mount}2/w", tmp_path, f"{mount}/../w", "relative"):
        for call in (client.stage, client.publish):
            assert refusal(call, plan_of(), outside)[0] in ("NOT_ALLOWED", "INVALID_REQUEST")
        assert refusal(client.remove_workspace, "t", outside)
    client.remove_workspace("t", mount / "tasks/1")
    assert os.listdir(mount / "tasks") == []


def test_a_link_cannot_stand_in_for_a_workspace(on_network, mount):
    write_tree(mount, {"victim/sub/f": b"theirs"})
    (mount / "mine").symlink_to("victim")
    client = on_network(WorkspaceRoots=[str(mount)])

    with pytest.raises(StorageError, match="link"):
        client.stage(plan_of(), mount / "mine/sub")
    with pytest.raises(StorageError, match="link"):
        client.remove_workspace("t", mount / "mine/sub")

    assert read_tree(mount) == {"victim/sub/f": b"theirs"}


def test_a_routes_root_must_be_listed(on_network, mount, tmp_path):
    client = on_network(WorkspaceRoots=[str(tmp_path)], MountRoots=[str(mount)])
    plan = plan_of(s3_read_mounts=[{"bucket": "b", "root": "/etc"}])

    reason, message = refusal(client.stage, plan, tmp_path / "w")
    plan.s3_read_mounts[0].root = str(mount)
    plan.inputs.add(path="/g", url="s3://b/g")
    write_tree(mount, {"g": b"2"})
    client.stage(plan, tmp_path / "w").check()

    assert (reason, message.partition(":")[0]) == ("NOT_ALLOWED", "plan.s3_read_mounts[0].root")
    assert read_tree(tmp_path / "w") == {"f": b"1", "g": b"2"}
