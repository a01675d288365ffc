"""A kept workspace is published again, and its executor does not run again."""

import json
import os

from tesferry.v1.task_pb2 import State
from tests.k8s.lab import assert_complete, in_both_layouts, local_config, shell, task
from tests.support.processes import installed


@in_both_layouts
def test_a_kept_workspace_is_published_once_its_fault_is_mended(lab, layout):
    name = f"mended-{layout}"
    output = {"path": "/out", "type": "DIRECTORY", "url": f"s3://analysis-data/again/{name}"}
    executor = shell("echo ran >> /out/runs; ln -s nowhere /out/link; echo printed")
    lab.submit(task(name, executor, outputs=[output]), local_config(Layout=layout))
    assert lab.client.wait(name).state == State.SYSTEM_ERROR

    (lab.folder(name) / "out/link").unlink()
    (lab.folder(name) / "out/link").write_text("mended")
    command = ("tesferry", "republish", name, "--config", "/dev/stdin")
    done = installed(*command, input=json.dumps(local_config()), env=dict(os.environ))

    assert (done.returncode, json.loads(done.stdout)["state"]) == (0, "COMPLETE"), done.stderr
    assert lab.client.republish(name).state == State.COMPLETE
    ended = lab.finish(name)
    assert_complete(ended)
    assert [log.stdout for log in ended.logs[0].logs] == ["printed\n"]
    assert [(each.path, each.size_bytes) for each in ended.logs[0].outputs] == [
        ("/out/link", len("mended")),
        ("/out/runs", len("ran\n")),
    ]
