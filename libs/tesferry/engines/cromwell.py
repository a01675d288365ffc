"""Cromwell, through its TES backend."""

import posixpath
import re

from tesferry.engines.base import Engine
from tesferry.v1.task_pb2 import Task

_EXECUTION_DIRECTORY = re.compile(r"(.+/call-[^/]+(/shard-\d+)?(/attempt-\d+)?)/execution")
_SHARD_OR_ATTEMPT = re.compile(r"/(shard|attempt)-(\d+)(?=/)")
_LAST_ATTEMPT = re.compile(r"(, | \()attempt (\d{1,9})\)\Z")
# Every process of the script inherits descriptor 9, so its pipe closes when the last has ended.
# dash's `read` has no time limit, and says so with status 2.
_AWAIT_BACKGROUND = (
    'exec 8>&1; { "$0" "$@" 9>&1 >&8 8>&-; echo $?; } | '
    "{ read -r code; read -r -t 5 _; test $? = 2 && timeout 5 cat; exit ${code:-1}; } 2>/dev/null"
)
_SHELLS = ("bash", "sh", "ash", "dash")


class Cromwell(Engine):
    name = "Cromwell"
    how_to_resume = (
        "Submit the workflow to Cromwell again. With call caching on, it skips the steps that "
        "succeeded."
    )

    def sent(self, task: Task) -> bool:
        """It runs an input named `script`, and publishes the step's exit code, `rc`.

        With `output-mode = root`, it lists only the directory that holds that file.
        """
        script = _script(task)
        rc_file = self.exit_code_file(task)
        holders = {rc_file, posixpath.dirname(rc_file)} if call_directory(script) else {rc_file}
        return (
            posixpath.basename(script) == "script"
            and any(output.path.rstrip("/") in holders for output in task.outputs)
            and any(entry.path == script for entry in task.inputs)
        )

    def command(self, task: Task) -> list[str]:
        """Its script does not wait for the `tee`s that write the step's `stdout` and `stderr`.

        They would die with the container, perhaps before they have written, so they get a few
        seconds. A daemon that the step has left behind costs those.
        """
        shell, *arguments = command = super().command(task)
        is_shell = posixpath.basename(shell) in _SHELLS
        return [shell, "-c", _AWAIT_BACKGROUND, shell, *arguments] if is_shell else command

    def exit_code_file(self, task: Task) -> str:
        """Cromwell sends a workdir only for a step that has `dockerWorkingDir`."""
        return posixpath.join(task.executors[0].workdir or posixpath.dirname(_script(task)), "rc")

    def step_logs(self, task: Task) -> dict[str, str]:
        directory = posixpath.dirname(self.exit_code_file(task))
        return {stream: posixpath.join(directory, stream) for stream in ("stdout", "stderr")}

    def step_name(self, task: Task) -> str:
        """Only the path has the shards and attempts, also of the workflows that hold the step."""
        parts = [" ".join(found) for found in _SHARD_OR_ATTEMPT.findall(_script(task))]
        return f"{task.name} ({', '.join(parts)})".lstrip() if parts else task.name

    def earlier_attempt_name(self, task: Task) -> str:
        """The first attempt has no number."""
        if not (found := _LAST_ATTEMPT.search(name := self.step_name(task))):
            return ""
        start, earlier = name[: found.start()], int(found[2]) - 1
        if earlier > 1:
            return f"{start}{found[1]}attempt {earlier})"
        return f"{start})" if found[1] == ", " else start

    def run_id(self, task: Task) -> str:
        """A subworkflow has a `workflow_id` of its own, and shares this one."""
        return task.tags.get("root_workflow_id", "")

    def workflow_name(self, task: Task) -> str:
        """A run's directory is WORKFLOW/ID. A subworkflow's steps have another name."""
        before, found, _ = _script(task).partition(f"/{self.run_id(task)}/")
        return posixpath.basename(before) if found else ""


def call_directory(script: str) -> str:
    """The directory of a step's inputs and work, or "" if the script is no step's.

    Cromwell sends no volume for it, though steps move, link and compress their inputs.
    """
    found = _EXECUTION_DIRECTORY.fullmatch(posixpath.dirname(script))
    return found[1] if found else ""


def _script(task: Task) -> str:
    command = task.executors[0].command
    return command[-1] if command else ""
