"""Kept workspaces and pauses of the queue, as their commands and the page show them."""

from datetime import datetime

import pytest

from tests.gateway.api.test_tasks_command import environment, tasks
from tests.gateway.api.test_web_page import post, signed_in, token_of
from tests.support.commands import shell
from tests.support.processes import installed, wait_until


def unpublished(tes, share):
    """A task whose output's directory is a file, until the caller removes that."""
    script = f"echo ran >>{share}/runs; touch {share}/in-the-way; echo whole >out/f"
    outputs = [{"path": "/out/f", "url": "file:///shared/in-the-way/f"}]
    task_id = tes.create(executors=[shell(script)], outputs=outputs)
    assert tes.wait(task_id)["state"] == "SYSTEM_ERROR"
    return task_id


def own(tes, path):
    return tes.using(prefix="/tesferry/v1").send("POST", path)


def test_the_button_publishes_kept_outputs(served, share, tmp_path):
    tes = served.caller("ada")
    task_id = unpublished(tes, share)
    failed, browser = tes.report(task_id), signed_in(tes)
    kept = failed["kept"]
    assert (kept["has_outputs"], kept["place"]) == (True, str(tmp_path / "workspaces" / task_id))
    assert f"tesferry tasks republish {task_id}" in tes.get(task_id)["logs"][0]["system_logs"][-1]
    assert b"Publish again" in browser.send("GET", f"/tasks/{task_id}").data

    for verb in ("republish", "discard"):
        path, elsewhere = f"/tasks/{task_id}/{verb}", {"Sec-Fetch-Site": "cross-site"}
        assert post(browser, path).status == 403
        assert post(browser, path, elsewhere, token=token_of(browser)).status == 403
        assert own(served.caller("eve"), f"/tasks/{task_id}:{verb}").status == 404
    (share / "in-the-way").unlink()
    assert post(browser, f"/tasks/{task_id}/republish", token=token_of(browser)).status == 303

    assert tes.wait(task_id)["state"] == "COMPLETE"
    assert [(share / name).read_text() for name in ("in-the-way/f", "runs")] == ["whole\n", "ran\n"]
    report = tes.report(task_id)
    assert (report["kept"], report["executors"][0]["run"]["exit_code"]) == (None, 0)
    assert "in-the-way" in " ".join(report["system_logs"])
    (publishing,) = (step for step in report["timeline"] if step["step"] == "publishing")
    times = failed["end_time"], publishing["start_time"], publishing["end_time"]
    assert sorted(times, key=datetime.fromisoformat) == list(times)
    assert own(tes, f"/tasks/{task_id}:republish").status == 200


@pytest.mark.real
def test_the_command_replaces_a_newer_file_only_by_force(tes, share):
    task_id = unpublished(tes, share)
    assert "The outputs are kept in" in tasks(tes, "get", task_id).stdout
    (share / "in-the-way").unlink()
    (share / "in-the-way").mkdir()
    (newer := share / "in-the-way/f").write_text("newer")

    assert (tasks(tes, "republish", task_id).returncode, newer.read_text()) == (1, "newer")
    forced = tasks(tes, "republish", task_id, "--force")
    assert (forced.returncode, newer.read_text()) == (0, "whole\n")


@pytest.mark.real
def test_a_discarded_workspace_goes_and_its_log_stays(tes, share, tmp_path):
    task_id = unpublished(tes, share)

    assert tasks(tes, "discard", task_id).returncode == 0

    report = tes.report(task_id)
    assert (report["state"], report["kept"]) == ("SYSTEM_ERROR", None)
    assert "kept" not in " ".join(report["system_logs"])
    assert "keeps no outputs to publish" in tasks(tes, "republish", task_id).stderr
    wait_until(lambda: not list((tmp_path / "workspaces").iterdir()))


@pytest.mark.real
def test_only_an_admin_pauses_the_queue_and_everything_says_so(served, tes):
    def queue(caller, *arguments):
        return installed("tesferry", "queue", *arguments, env=environment(caller))

    admin = served.caller("root", admin=True)
    assert own(tes, "/queue:pause").status == 403
    assert own(admin, "/queue:pause?team=typo").status == 400
    assert "The queue is paused" in queue(admin, "pause").stdout

    task_id = tes.create(executors=[shell("true")])
    assert "The queue is paused" in tes.report(task_id)["summary"]
    assert b"The queue is paused" in signed_in(tes).send("GET", "/").data
    assert tes.metrics()("tesferry_gateway_queue_paused") == 1
    assert queue(admin, "resume").stdout == "The queue is running.\n"
    assert tes.wait(task_id)["state"] == "COMPLETE"
