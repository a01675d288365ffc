"""The task lifecycle: plan, stage, execute, publish and verify, through the public API alone."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from copy import copy
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Protocol

from tesferry import CanceledError, CancelToken, Client, TesferryError, engines
from tesferry.allowed_images import image_to_run
from tesferry.backend_parameters import ON_ONE_MACHINE, placement_of, report_unhonoured
from tesferry.documents.findings import Findings
from tesferry.durations import moment
from tesferry.errors import describe, quoted
from tesferry.files import disk
from tesferry.process.cancellation import canceled_after
from tesferry.process.resources import usable_memory_bytes
from tesferry.storage import routes
from tesferry.storage.cache_layout import with_binds
from tesferry.tasks import task_log, usage
from tesferry.tasks.task_limits import Limits, limits_of
from tesferry.v1.config_pb2 import ExecutorsConfig
from tesferry.v1.events_pb2 import EventKind
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import Bind, StoragePlan
from tesferry.v1.planner_pb2 import TaskTrace, Usage
from tesferry.v1.stored_pb2 import Checkpoint
from tesferry.v1.task_pb2 import ExecutorLog, FileType, State, Task
from tesferry.v1.transfer_pb2 import CacheBinding, PublishOutputsResponse, StageInputsResponse
from tesferry.v1.verifier_pb2 import VerifyRequest
from tesferry_worker.ending import ending, verify_outputs
from tesferry_worker.exit_codes import note_hidden_failure
from tesferry_worker.observer import Observer, Phase
from tesferry_worker.runtimes.interface import (
    ExecutorCanceledError,
    OutOfTimeError,
    Runtime,
    Step,
    TailReader,
)
from tesferry_worker.step_logs import StepLogs
from tesferry_worker.tracing import Tracer

_STREAMS_SECONDS = 30
_GPU_RUNTIMES = ("container", "apptainer")


class CheckpointStore(Protocol):
    """Storage for one attempt's finished work. A write is durable when it returns.

    A store that several workers can reach must refuse the writes of all but the latest.
    """

    @property
    def executors_begun(self) -> int:
        """How many executors any worker has started. None of them may start again."""

    def begin_executor(self, index: int) -> None:
        """Record that this executor is about to start."""

    def load(self) -> Checkpoint:
        """The latest checkpoint, or an empty one."""

    def save(self, checkpoint: Checkpoint) -> None:
        """Replace the latest checkpoint."""


class Worker:
    """Runs one attempt at `task`, which comes from `task_log.new_attempt`, and fills in its log.

    A worker uses only its caller's thread, so many can share one process and one client. Call
    `run_remaining_phases`, or single phases, inside `attempt`. With `checkpoints`, a later worker
    can continue after `restore_checkpoint`, and no executor ever starts twice.
    """

    def __init__(
        self,
        client: Client,
        task: Task,
        workspace: str,
        *,
        trace: TaskTrace | None = None,
        observer: Observer | None = None,
        checkpoints: CheckpointStore | None = None,
        cancel: CancelToken | None = None,
        cache_binding: CacheBinding.ValueType = CacheBinding.CACHE_BINDING_CACHED_FILES,
        team: str = "",
        executors: ExecutorsConfig | None = None,
        unmodified_since: datetime | None = None,
        archive: Path | None = None,
    ) -> None:
        self.task = task
        self.team = team
        self.trace = TaskTrace() if trace is None else trace
        self.workspace = workspace
        self.is_waiting_to_publish = False
        self._client = client
        self._executors = executors or ExecutorsConfig()
        self._observer = observer or Observer()
        self._checkpoints = checkpoints
        self._cancel = cancel or CancelToken()
        self._log = task.logs[-1]
        self._archive = archive
        self._tracer = Tracer(self.trace, archive)
        self._step_logs = StepLogs(task, workspace, archive)
        self._unmodified_since = unmodified_since
        self._cache_binding = cache_binding
        self._cache_binds: Sequence[Bind] = ()
        self._has_unverified_outputs = False

    @property
    def executor_failed(self) -> bool:
        return task_log.executor_failed(self.task, self._log.logs)

    @property
    def keeps_workspace(self) -> bool:
        """After the attempt: whether the workspace may hold the only copy of wanted outputs."""
        return self._has_unverified_outputs and self.task.state != State.CANCELED

    def attempt(self) -> AbstractContextManager[None]:
        """A block that gives the task its final state, as `ending` does."""
        return ending(self.task, self.trace)

    def restore_checkpoint(self) -> None:
        """Load what earlier workers finished, so that it is not done again."""
        if self._checkpoints:
            checkpoint = self._checkpoints.load()
            task_log.restore(self.task, checkpoint)
            self.trace.CopyFrom(checkpoint.trace)
            self._cache_binds = checkpoint.cache_binds

    def snapshot(self) -> Checkpoint:
        """The log and trace now, with a running executor's output. Any thread may call this."""
        return self._tracer.snapshot(self._log)

    def run_remaining_phases(
        self, plan: StoragePlan, runtime: Runtime, *, reset_workspace: bool = True
    ) -> None:
        """`run_until_published`, and then verify."""
        if not self._executors_begun:
            self._client.check_verifier(plan, cancel=self._cancel)
        self.verify(self.run_until_published(plan, runtime, reset_workspace=reset_workspace))

    def run_until_published(
        self,
        plan: StoragePlan,
        runtime: Runtime,
        *,
        reset_workspace: bool = True,
        is_placed: bool = False,
    ) -> VerifyRequest:
        """Stage, execute and publish, skipping what the restored checkpoint has done.

        Staging starts by deleting the workspace, so that files which an earlier task of this id
        left cannot pass for outputs. Only a caller that has dealt with those may turn that off.
        `is_placed` says that the task's zones, GPUs and the like have been seen to.
        """
        self._log.metadata["runtime"] = runtime.name
        if not self._executors_begun:
            if not is_placed:
                self._report_placement(runtime)
            runtime.fetch_images([self._step(i, plan) for i in range(len(self.task.executors))])
            self._stage_when_there_is_room(plan, reset_workspace=reset_workspace)
        try:
            self.execute(plan, runtime)
        except TesferryError:
            if self._log.logs and plan.streams and plan.outputs:
                runtime.remove_executors()
                self._publish_streams(plan)
            raise
        finally:
            runtime.reclaim_files(plan, self.workspace)
        self._has_unverified_outputs = True
        runtime.remove_executors()
        return self.publish(plan)

    def plan(self, *, can_bind: bool = False) -> StoragePlan:
        self._begin(Phase.PLANNING)
        request = task_log.as_request(self.task)
        plan = self._client.plan(request, can_bind=can_bind, cancel=self._cancel, team=self.team)
        self.note(*plan.warnings)
        return plan

    def stage(self, plan: StoragePlan) -> None:
        """Create the workspace and put every input in it."""
        self._begin(Phase.STAGING)

        def watch(response: StageInputsResponse) -> None:
            self._tracer.copied(response)
            self._observer.copied(response.progress)

        staging = self._client.stage(
            plan,
            self.workspace,
            watch=watch,
            cancel=self._cancel,
            cache_binding=self._cache_binding,
        )
        task_log.fill_types(self.task.inputs, staging.types)
        self._cache_binds = staging.summary.binds
        if hits := staging.summary.cache_hits:
            saved = staging.summary.cache_bytes_saved
            self._log.metadata.update(cache_hits=str(hits), cache_bytes_saved=str(saved))
        if staging.evidence:
            counts = (f"{name}: {count}" for name, count in sorted(staging.evidence.items()))
            self._log.metadata["input_evidence"] = "; ".join(counts)
        self.note(*staging.warnings)
        staging.check()
        is_whole = self._cache_binding == CacheBinding.CACHE_BINDING_WHOLE_INPUTS
        if is_whole and len(self._cache_binds) != len(plan.cache_binds):
            raise TesferryError(
                Reason.REASON_INVALID_CONFIG,
                "executors mount inputs from the cache, but the transfer service left none there. "
                "Give it the planner's Transfer.Cache.",
            )

    def execute(self, plan: StoragePlan, runtime: Runtime) -> None:
        """Run the executors that have no log yet, in order, until one fails."""
        self._begin(Phase.EXECUTING, len(self.task.executors))
        plan = with_binds(plan, self._cache_binds)
        self._step_logs.leave_out(plan.unlogged_streams)
        self._save_checkpoint()
        for index in range(len(self._log.logs), len(self.task.executors)):
            if self.executor_failed:
                return
            self._cancel.check()
            step = self._step(index, plan)
            self._observer.executing(step)
            try:
                self._log.logs.append(self._run_executor(step, runtime))
            except ExecutorCanceledError as canceled:
                self._log.logs.append(canceled.log)
                if isinstance(canceled, OutOfTimeError):
                    raise step.out_of_time() from None
                raise
            finally:
                for ended in self._log.logs[index:]:
                    self._step_logs.put_into(ended)
            note_hidden_failure(self.task, self.trace, self.workspace)
            if (code := self._log.logs[-1].exit_code) and not self.trace.step_exit_code:
                ignored = ", which ignore_error allows" if step.executor.ignore_error else ""
                cause = task_log.exit_cause(self.task, self.trace, index, code)
                self.note(f"{step.field}: exited with code {code}{ignored}. {cause}".rstrip())
            self._save_checkpoint()

    def publish(self, plan: StoragePlan) -> VerifyRequest:
        """Publish what exists, and return the proof that `verify` needs.

        A file's failure is logged and not raised: the other files are still to be verified, and
        the proof's summary counts it, so the verifier fails the task.
        """
        self._has_unverified_outputs = True
        self._begin(Phase.PUBLISHING)
        skipped: dict[str, str] = {}
        if self.trace.step_exit_code:
            plan = copy(plan)
            plan.step_failed = True

        def watch(response: PublishOutputsResponse) -> None:
            for result in response.results:
                is_stored = result.HasField("receipt") or result.type == FileType.DIRECTORY
                if result.warning and not is_stored and len(skipped) < task_log.LINES_PER_CALL:
                    skipped[result.path] = result.warning
            self.is_waiting_to_publish = bool(response.progress.waiting)
            self._tracer.copied(response)
            self._observer.copied(response.progress)

        try:
            publication = self._client.publish(
                with_binds(plan, self._cache_binds),
                self.workspace,
                executor_failed=self.executor_failed,
                unmodified_since=self._unmodified_since,
                watch=watch,
                cancel=self._cancel,
            )
        except CanceledError:
            if routes.writes_directly(plan):
                self._await_overwrites(plan)
            raise
        task_log.fill_types(self.task.outputs, publication.types)
        self.note(*publication.warnings)
        for path, cause in skipped.items():
            kind = EventKind.EVENT_KIND_OUTPUT_SKIPPED
            self.trace.events.add(kind=kind, subject=path, cause=cause).time.GetCurrentTime()
        self.note(*map(describe, publication.failures))
        self._observer.published(publication)
        return publication.proof

    def verify(self, proof: VerifyRequest) -> None:
        self._cancel.check()
        verify_outputs(self._client, self.task, self.trace, proof, self._observer, self._cancel)
        self._has_unverified_outputs = bool(proof.summary.withheld_count)

    def clear_mounts(self, plan: StoragePlan) -> None:
        """Delete the parts of the workspace that executors will see."""
        for mount in plan.mounts:
            path = self.workspace + mount.path
            self._client.remove_workspace(self.task.id, path, cancel=self._cancel)

    def remove_workspace(self) -> None:
        """Delete the workspace, even after a cancel. A failure is logged, and changes no state."""
        try:
            self._client.remove_workspace(self.task.id, self.workspace)
        except TesferryError as error:
            self.note(f"The workspace could not be removed: {error}")

    def note(self, *lines: str) -> None:
        """Add to the task's `system_logs`."""
        task_log.add_system_logs(self.task, lines)

    @property
    def _executors_begun(self) -> int:
        return self._checkpoints.executors_begun if self._checkpoints else 0

    def _report_placement(self, runtime: Runtime) -> None:
        why = f"the {runtime.name} runtime has no means for it"
        findings = Findings(Reason.REASON_INVALID_TASK)
        honoured = ON_ONE_MACHINE if runtime.name in _GPU_RUNTIMES else ("wall_time",)
        for name, source in placement_of(self.task).sources.items():
            if name not in honoured:
                report_unhonoured(self.task, source, why, findings)
        findings.check()
        self.note(*findings.warnings)

    def _stage_when_there_is_room(self, plan: StoragePlan, *, reset_workspace: bool) -> None:
        while True:
            try:
                if reset_workspace:
                    self._client.remove_workspace(self.task.id, self.workspace, cancel=self._cancel)
                return self.stage(plan)
            except TesferryError as error:
                if not (error.reason == Reason.REASON_NO_SPACE and self._observer.await_room()):
                    raise

    def _step(self, index: int, plan: StoragePlan) -> Step:
        limits = limits_of(self.task, self._executors)
        spent = (moment(run.end_time) - moment(run.start_time) for run in self._log.logs[:index])
        executor = copy(self.task.executors[index])
        executor.image = image_to_run(executor.image, self._executors)
        if engine := engines.recognise(self.task):
            executor.command[:] = engine.command(self.task)
        return Step(
            index,
            executor,
            plan,
            self.workspace,
            cancel=self._cancel,
            was_begun=index < self._executors_begun,
            mark_begun=partial(self._begin_executor, index),
            mark_running=partial(self._mark_running, index),
            add_event=partial(task_log.add_event, self.task, self.trace),
            report_wait=self._observer.waiting,
            note_image=partial(self._tracer.note_image, index),
            archive=self._archive,
            limits=limits,
            time_left=limits.wall_time and limits.wall_time - sum(spent, timedelta()),
            report_usage=partial(self._record_usage, index),
            report_node=self._record_node,
            report_memory_kill=partial(self._record_memory_kill, index, limits),
        )

    def _run_executor(self, step: Step, runtime: Runtime) -> ExecutorLog:
        try:
            return runtime.run(step)
        finally:
            self._tracer.executor_ended()
            step.report_usage(Usage(disk_used_bytes=disk.tree_bytes(Path(self.workspace))))

    def _record_usage(self, index: int, seen: Usage) -> None:
        usage.record(self.trace, index, seen)
        usage.write_metadata(self._log, self.trace)

    def _record_node(self, name: str) -> None:
        self.trace.node = name
        usage.write_metadata(self._log, self.trace)

    def _record_memory_kill(self, index: int, limits: Limits) -> None:
        self._record_usage(index, Usage())
        job_bytes = usable_memory_bytes() if "SLURM_JOB_ID" in os.environ else 0
        kill = usage.memory_kill(f"executors[{index}]", limits, self.trace.usage[index], job_bytes)
        task_log.add_event(self.task, self.trace, kill)

    def _publish_streams(self, plan: StoragePlan) -> None:
        """For a task that was stopped. Nobody waits for a bucket to show them, or for a store."""
        try:
            with canceled_after(_STREAMS_SECONDS) as deadline:
                publication = self._client.publish(
                    with_binds(plan, self._cache_binds),
                    self.workspace,
                    executor_failed=True,
                    streams_only=True,
                    cancel=deadline,
                )
            self.note(*map(describe, publication.failures))
            self.note(
                *(f"{quoted(each.path)} was published." for each in publication.proof.receipts)
            )
        except TesferryError as error:
            cause = f"that took over {_STREAMS_SECONDS} s." if deadline.is_canceled else error
            self.note(f"The executors' stdout and stderr were not published: {cause}")

    def _await_overwrites(self, plan: StoragePlan) -> None:
        """The transfer service ends with this worker, which would cut an overwrite short.

        A call that publishes nothing returns once the canceled one has ended.
        """
        nothing = copy(plan)
        del nothing.outputs[:]
        with suppress(TesferryError):
            self._client.publish(
                nothing, self.workspace, watch=lambda each: self._observer.copied(each.progress)
            )

    def _mark_running(self, index: int, start_time: str, read_tails: TailReader) -> None:
        self._tracer.running(index, start_time, partial(self._step_logs.tails, read_tails))
        self._observer.running(index)

    def _begin_executor(self, index: int) -> None:
        if self._checkpoints:
            self._checkpoints.begin_executor(index)

    def _save_checkpoint(self) -> None:
        if self._checkpoints:
            checkpoint = task_log.checkpoint_of(self.task, self.trace)
            checkpoint.cache_binds.extend(self._cache_binds)
            self._checkpoints.save(checkpoint)

    def _begin(self, phase: Phase, total: int = 0) -> None:
        self._cancel.check()
        self._tracer.began(phase)
        self._observer.began(phase, total)
