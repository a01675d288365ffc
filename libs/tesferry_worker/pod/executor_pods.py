"""Runs each executor in a Pod of its own."""

import time
from datetime import timedelta

from tesferry import CanceledError, TesferryError
from tesferry.errors import from_os_error, quoted
from tesferry.files.rooted import Root
from tesferry.v1.stored_pb2 import Submission
from tesferry.v1.task_pb2 import ExecutorLog, Task
from tesferry_kube import names, pods
from tesferry_kube.api import Object
from tesferry_kube.manifests import Manifests
from tesferry_worker import task_log
from tesferry_worker.pod import launch
from tesferry_worker.pod.record_writer import RecordWriter
from tesferry_worker.runtimes.interface import ExecutorCanceledError, Step

_STARTING_WATCH_SECONDS = 5
_RUNNING_WATCH_SECONDS = 45


class PodRuntime:
    name = "kubernetes"
    can_bind = True
    notice = "The kubernetes runtime runs each image in a Pod of its own."

    def __init__(self, writer: RecordWriter, submission: Submission, task: Task) -> None:
        self._writer = writer
        self._record = writer.record
        self._api = writer.record.api
        self._manifests = Manifests(submission)
        self._task = task

    def run(self, step: Step) -> ExecutorLog:
        log = ExecutorLog(start_time="" if step.was_begun else task_log.now())
        with Root(step.workspace, seen_as=["/"]) as workspace:
            try:
                ended = (
                    self._earlier_result(step) if step.was_begun else self._run_pod(step, workspace)
                )
                self._note_exit(step, ended, log)
            except CanceledError:
                raise ExecutorCanceledError(self._stop(step, workspace, log)) from None
            except TesferryError:
                if self._stop(step, workspace, log).stdout or log.stderr:
                    self._task.logs[-1].logs.append(log)
                raise
            log.stdout, log.stderr = launch.tails(step, workspace)
        return log

    def remove_executors(self) -> None:
        """Delete the task's executor Pods, and wait until none can write to the workspace."""
        executors = self._record.owned | {names.ROLE: "executor"}
        while True:  # A Pod whose creation was in flight can appear after a deletion.
            self._api.delete_all("Pod", executors)
            if all(map(pods.is_abandoned, self._api.all("Pod", executors))):
                return
            time.sleep(0.5)

    def _run_pod(self, step: Step, workspace: Root) -> Object:
        """Create the executor's Pod, and return its container's final state."""
        self.remove_executors()
        try:
            launch.prepare(step, workspace)
        except OSError as error:
            raise from_os_error(error, "the executor's launcher") from None
        manifest = self._manifests.executor_pod(step.index)
        name = manifest["metadata"]["name"]
        step.mark_begun()
        try:
            self._record.own(manifest)
        except TesferryError as error:
            raise step.refusal(f"could not start: {error}") from None
        timeout = self._record.head.start_timeout.ToTimedelta()
        for pod in self._api.follow("Pod", name, _STARTING_WATCH_SECONDS, step.cancel):
            if self._state(step, pod).keys() & {"running", "terminated"}:
                break
            self._keep_waiting(step, pod or {}, timeout)
        self._writer.show(f"{step.field} is running")
        states = (
            self._state(step, pod)
            for pod in self._api.follow("Pod", name, _RUNNING_WATCH_SECONDS, step.cancel)
        )
        return next(dict(state["terminated"]) for state in states if "terminated" in state)

    def _keep_waiting(self, step: Step, pod: Object, timeout: timedelta) -> None:
        if not pods.is_live(pod) or pods.is_overdue(pod, timeout):
            raise step.refusal(f"could not start: {pods.explain(self._api, pod)}.")
        if trouble := pods.trouble(pod):
            self._writer.show(f"{step.field} waits: {trouble}")

    def _earlier_result(self, step: Step) -> Object:
        """The final state of an executor that an earlier worker began. It never runs again."""
        pod = self._record.get_owned("Pod", f"executor{step.index}")
        if pod and (ended := self._state(step, pod).get("terminated")):
            return dict(ended)
        raise step.lost()

    def _state(self, step: Step, pod: Object | None) -> Object:
        """The executor container's state, unless the cluster has interfered with it."""
        if pod is None or not self._record.owns(pod):
            raise step.refusal("was stopped by the cluster: its Pod was deleted.")
        if cause := pods.disruption(pod):
            raise step.refusal(f"was stopped by the cluster: {cause}.")
        return pods.container_state(pod, self._manifests.executor_container)

    def _note_exit(self, step: Step, ended: Object, log: ExecutorLog) -> None:
        if ended.get("reason") not in ("Completed", "Error", "OOMKilled"):
            raise step.refusal(f"could not run: {pods.cause(ended)}.")
        if complaint := launch.complaint(ended):
            raise step.refusal(f"its stdin, stdout or stderr failed: {quoted(complaint)}.")
        if ended["reason"] == "OOMKilled":
            advice = "ran out of memory (OOMKilled). Ask for more with resources.ram_gb."
            task_log.add_system_logs(self._task, [f"{step.field}: {advice}"])
        log.exit_code = ended["exitCode"]
        log.start_time, log.end_time = ended.get("startedAt") or "", ended.get("finishedAt") or ""

    def _stop(self, step: Step, workspace: Root, log: ExecutorLog) -> ExecutorLog:
        """Stop an executor that has no exit code of its own, and log what it had written."""
        self.remove_executors()
        log.end_time = task_log.now()
        log.stdout, log.stderr = launch.tails(step, workspace)
        return log
