"""Tasks whose input is missing end before any executor, so most of this needs no sandbox."""

import pytest

from tests.frontend.server import frontend
from tests.support.commands import shell
from tests.support.ferry import mounted_config
from tests.support.processes import wait_until
from tests.support.proxy import fault_proxy, stall

MISSING = {"url": "/shared/absent", "path": "/in/absent"}


@pytest.fixture
def share(tmp_path):
    (tmp_path / "share").mkdir()
    return tmp_path / "share"


@pytest.fixture
def tes(start, share):
    return start({"SharedVolume": {"HostBasePath": "/shared", "ContainerBasePath": str(share)}})


def test_each_view_shows_what_tes_allows_it(tes):
    inputs = [{"content": "private", "path": "/in/note"}, MISSING]
    task_id = tes.create(name="doomed", inputs=inputs, executors=[shell("true")])
    full = tes.wait(task_id)
    assert full["inputs"][0] == {"content": "private", "path": "/in/note", "type": "FILE"}
    assert "/shared/absent" in full["logs"][0]["system_logs"][0]
    assert full["creation_time"]
    del full["inputs"][0]["content"], full["logs"][0]["system_logs"]
    assert tes.get(task_id, "BASIC") == full
    assert tes.call("GET", f"/tasks/{task_id}") == {"id": task_id, "state": "SYSTEM_ERROR"}


def test_lists_are_paged_and_filtered(tes):
    ids = [
        tes.create(name=name, tags=tags, inputs=[MISSING], executors=[shell("true")])
        for name, tags in [("align-1", {"lab": "a"}), ("call", {"lab": "b"}), ("align-2", {})]
    ]
    for task_id in ids:
        tes.wait(task_id)

    def listed(**query):
        return [task["id"] for task in tes.list(**query)["tasks"]]

    assert listed(page_size=2) == ids[:2]
    assert listed(page_token=tes.list(page_size=2)["next_page_token"]) == ids[2:]
    assert "next_page_token" not in tes.list(page_size=3)
    assert listed(name_prefix="align") == [ids[0], ids[2]]
    assert listed(tag_key="lab") == ids[:2]
    assert listed(tag_key="lab", tag_value="b") == [ids[1]]
    assert (listed(state="SYSTEM_ERROR"), listed(state="COMPLETE")) == (ids, [])


def test_bad_requests_are_refused_with_their_cause(tes):
    misplaced = {"outputs": [{"url": "/shared/a", "path": "/a"}], "executors": [shell("true")]}
    as_json = {"Content-Type": "application/json"}
    for method, path, options, status, words in [
        ("POST", "/tasks", {"json": misplaced}, 400, "outputs[0].path"),
        ("POST", "/tasks", {"body": "{", "headers": as_json}, 400, "the task"),
        ("POST", "/tasks", {"body": "{}"}, 415, "application/json"),
        ("GET", "/tasks/unknown", {}, 404, "no task"),
        ("POST", "/tasks/unknown:cancel", {}, 404, "no task"),
        ("GET", "/tasks?view=ALL", {}, 400, "view"),
        ("GET", "/tasks?state=DONE", {}, 400, "state"),
        ("GET", "/tasks?page_size=0", {}, 400, "page_size"),
        ("GET", "/tasks?page_size=many", {}, 400, "page_size"),
        ("GET", "/tasks", {"headers": {"Host": "example.org"}}, 400, "not trusted"),
    ]:
        response = tes.send(method, path, **options)
        assert (response.status, words in response.json()["message"]) == (status, True), path
    assert tes.list() == {"tasks": []}


def test_a_cancel_stops_a_stalled_download(start, moto, tmp_path):
    bucket = moto.new_bucket()
    with fault_proxy(moto.endpoint, lambda request: stall()) as proxy:
        tes = start({"GenericS3": [bucket.entry(Endpoint=proxy.endpoint)]})
        inputs = [{"url": bucket.put("slow", b"1"), "path": "/in/slow"}]
        task_id = tes.create(inputs=inputs, executors=[shell("true")])
        wait_until(lambda: proxy.requests)
        assert tes.cancel(task_id) == {}
        assert tes.wait(task_id)["state"] == "CANCELED"
    assert not list((tmp_path / "workspaces").iterdir())


def test_a_planner_without_a_cluster_is_the_servers_fault(planner):
    with frontend("--planner", planner) as tes:
        response = tes.send("POST", "/tasks", json={"executors": [shell("true")]})
    assert response.status == 500
    assert "JobsNamespace" in response.json()["message"]


@pytest.mark.real
def test_executors_run_until_one_fails_and_what_exists_is_published(tes, share):
    task_id = tes.create(
        outputs=[{"url": "/shared/results", "path": "/out/all"}],
        executors=[
            shell("echo $WORD >all/a; exit 3", workdir="/out", env={"WORD": "one"})
            | {"ignore_error": True},
            shell("echo out; echo err >&2", stdout="/out/all/both", stderr="/out/all/both"),
            shell("echo sorry >&2; exit 4"),
            shell("touch /out/all/never"),
        ],
    )
    task = tes.wait(task_id)
    logs = task["logs"][0]["logs"]
    assert task["state"] == "EXECUTOR_ERROR"
    assert [log["exit_code"] for log in logs] == [3, 0, 4]
    assert logs[2]["stderr"] == "sorry\n"
    assert "stderr" not in tes.get(task_id, "BASIC")["logs"][0]["logs"][2]
    assert task["outputs"][0]["type"] == "DIRECTORY"
    published = {file.name: file.read_text() for file in (share / "results").iterdir()}
    assert published == {"a": "one\n", "both": "out\nerr\n"}
    tes.cancel(task_id)
    assert tes.get(task_id) == task


@pytest.mark.real
def test_an_output_that_never_reaches_the_bucket_is_not_complete(start, moto, share):
    bucket = moto.new_bucket()
    tes = start(mounted_config(bucket, write=share, Timeout="200ms"))
    outputs = [{"url": bucket.url("results/a"), "path": "/out/a"}]
    task = tes.wait(tes.create(outputs=outputs, executors=[shell("echo a >/out/a")]))
    assert (task["state"], task["logs"][0]["outputs"]) == ("SYSTEM_ERROR", [])
    assert "is not verified" in task["logs"][0]["system_logs"][0]
