"""A running executor's output and a task's trace, through the planner, in both layouts."""

from tesferry.v1.planner_pb2 import Phase
from tesferry.v1.transfer_pb2 import Route
from tests.k8s.harness import eventually
from tests.k8s.lab import in_both_layouts, local_config, shell, task

COUNTED = "".join(f"{number}\n" for number in range(1, 5001))


@in_both_layouts
def test_output_that_goes_to_a_file_is_seen_while_it_runs(lab, layout):
    name = f"live-{layout}"
    script = "seq 5000; cat /v/in >&2; until [ -e /v/go ]; do sleep 0.2; done; echo last; exit 3"
    files = {
        "inputs": [{"path": "/v/in", "url": lab.bucket.put(f"{name}/in", b"staged\n")}],
        "outputs": [{"path": "/v/log", "url": lab.bucket.url(f"{name}/log")}],
    }
    executors = shell("echo first"), shell(script, stdout="/v/log")
    lab.submit(task(name, *executors, **files), local_config(Layout=layout))

    def has_written():
        live = lab.client.inspect(name, live=True)
        runs = [run for log in live.task.logs for run in log.logs]
        assert not live.status.HasField("end_time"), live
        return len(runs) == 2 and runs[1].stderr and runs[1].stdout.endswith("5000\n") and live

    lab.reach(name, lambda status: status.detail == "executors[1] is running")
    live = eventually(has_written)
    (lab.folder(name) / "v/go").touch()
    lab.client.wait(name)
    ended = lab.client.inspect(name)
    lab.finish(name)

    first, running = live.task.logs[0].logs
    assert (first.stdout, running.stderr, running.end_time) == ("first\n", "staged\n", "")
    assert running.stdout == COUNTED[-10 * 1024 :]
    assert running.start_time == ended.task.logs[0].logs[1].start_time
    assert [each.stdout_bytes for each in live.trace.output_sizes] == [6, len(COUNTED)]
    assert [file.route for file in live.trace.inputs.files] == [Route.ROUTE_S3]
    assert ended.status.detail == "executors[1]: exited with code 3."
    assert ended.trace.output_sizes[1].stdout_bytes == len(COUNTED) + 5
    assert [file.evidence for file in ended.trace.outputs.files] == ["acknowledged"]
    assert [each.bytes for each in ended.trace.inputs.totals] == [7]
    phases = [start.phase for start in ended.trace.phases]
    assert phases == list(range(Phase.PHASE_STAGING, Phase.PHASE_ENDED))
