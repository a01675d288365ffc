"""What a user of py-tes does. It runs in py-tes's environment, and prints what it saw."""

import json
import sys
import time

import tes

server, source, destination = sys.argv[1:]
client = tes.HTTPClient(server)


def await_state(task_id, state):
    while client.get_task(task_id, "MINIMAL").state != state:
        time.sleep(0.05)


shout = client.create_task(
    tes.Task(
        name="shout",
        inputs=[tes.Input(url=source, path="/in/words"), tes.Input(content="", path="/empty")],
        outputs=[tes.Output(url=destination, path="/out/loud")],
        resources=tes.Resources(cpu_cores=1, ram_gb=0.5),
        executors=[
            tes.Executor("any", ["tr", "a-z", "A-Z"], stdin="/in/words", stdout="/out/loud"),
            tes.Executor("any", ["cat", "/empty", "/out/loud"]),
        ],
    )
)
ended = client.wait(shout, timeout=60).state
log = client.get_task(shout, "FULL").logs[0]

sleep = client.create_task(tes.Task(executors=[tes.Executor("any", ["sleep", "600"])]))
await_state(sleep, "RUNNING")
client.cancel_task(sleep)
await_state(sleep, "CANCELED")

first = client.list_tasks("BASIC", page_size=1)
second = client.list_tasks("FULL", page_size=1, page_token=first.next_page_token)
seen = {
    "artifact": client.get_service_info().type["artifact"],
    "ended": ended,
    "printed": log.logs[1].stdout,
    "outputs": [[output.url, output.size_bytes] for output in log.outputs],
    "pages": [[task.state for task in page.tasks] for page in (first, second)],
}
print(json.dumps(seen))
