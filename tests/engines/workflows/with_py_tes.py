"""What a user of py-tes does. It runs in py-tes's environment, and prints what it saw."""

import json
import sys
import time

import tes

server, key, source, destination = sys.argv[1:]
client = tes.HTTPClient(server, token=key)


def await_state(task_id, state):
    while client.get_task(task_id, "MINIMAL").state != state:
        time.sleep(0.05)


def shout(number):
    return tes.Task(
        name="shout",
        inputs=[tes.Input(url=source, path="/in/words"), tes.Input(content="", path="/empty")],
        outputs=[tes.Output(url=f"{destination}{number}", path="/out/loud")],
        resources=tes.Resources(cpu_cores=1, ram_gb=0.5),
        executors=[
            tes.Executor("any", ["tr", "a-z", "A-Z"], stdin="/in/words", stdout="/out/loud"),
            tes.Executor("any", ["cat", "/empty", "/out/loud"]),
        ],
    )


shouts = [client.create_task(shout(number)) for number in range(3)]
failing = client.create_task(tes.Task(executors=[tes.Executor("any", ["sh", "-c", "exit 3"])]))
ended = [client.wait(task_id, timeout=300).state for task_id in (*shouts, failing)]
log = client.get_task(shouts[0], "FULL").logs[0]

sleep = client.create_task(tes.Task(executors=[tes.Executor("any", ["sleep", "600"])]))
await_state(sleep, "RUNNING")
client.cancel_task(sleep)
await_state(sleep, "CANCELED")

first = client.list_tasks("BASIC", page_size=1)
second = client.list_tasks("FULL", page_size=2, page_token=first.next_page_token)
seen = {
    "artifact": tes.HTTPClient(server, user="ada", password=key)
    .get_service_info()
    .type["artifact"],
    "ended": ended,
    "exit_code": client.get_task(failing, "BASIC").logs[0].logs[0].exit_code,
    "printed": log.logs[1].stdout,
    "outputs": [[output.url, output.size_bytes] for output in log.outputs],
    "pages": [[task.state for task in page.tasks] for page in (first, second)],
}
print(json.dumps(seen))
