from tesferry.v1.task_pb2 import State, Task
from tesferry_cli.records import new_record
from tesferry_cli.runtimes.process import ProcessRuntime
from tesferry_cli.worker import Worker
from tesferry_planner.service import PlannerService
from tesferry_transfer.service import TransferService
from tesferry_verifier.service import VerifierService
from tests.support.commands import shell
from tests.support.services import client_of, config_of, task_of


def test_a_new_worker_resumes_from_a_stored_record(tesferry, tmp_path):
    config, workspace = config_of(tesferry.config), str(tmp_path / "w")
    task = task_of(
        executors=[shell("echo ran >> o/f; exit 3"), shell("echo too >> o/f")],
        outputs=[{"path": "/o/f", "url": "/shared/f"}],
    )
    services = PlannerService(config), TransferService(config), VerifierService(config)
    with client_of(*services) as client:
        first = Worker(client, new_record(task), workspace)
        plan = first.plan()
        first.stage(plan)
        first.execute(plan, ProcessRuntime())

        second = Worker(client, Task.FromString(first.record.SerializeToString()), workspace)
        with second.attempt():
            second.execute(plan, ProcessRuntime())
            second.verify(second.publish(plan))

    assert second.record.state == State.EXECUTOR_ERROR
    assert [output.path for output in second.record.logs[0].outputs] == ["/o/f"]
    assert (tesferry.share / "f").read_text() == "ran\n"
