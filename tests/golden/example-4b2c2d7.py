"""Takes one task through tesferry: one_task.py PLANNER TRANSFER VERIFIER TASK WORKSPACE.

Executors run on this machine, in the workspace. A real frontend starts containers there.
"""

import subprocess
import sys
from pathlib import Path

from tesferry import Client, parse_task

planner, transfer, verifier, task_file, workspace = sys.argv[1:]
task = parse_task(Path(task_file).read_bytes())
with Client(planner=planner, transfer=transfer, verifier=verifier) as client:
    plan = client.plan(task)
    client.stage(plan, workspace).check()
    failed = any(subprocess.call(each.command, cwd=workspace) for each in task.executors)
    proof = client.publish(plan, workspace, executor_failed=failed).check().proof
    print(*(output.url for output in client.verify(proof).check().outputs), sep="\n")
    client.remove_workspace(task.id, workspace)
sys.exit(failed)
