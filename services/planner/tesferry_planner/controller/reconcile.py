"""Takes one task a step further. Each step may be repeated, and each write is compare-and-swap."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from tesferry.errors import TesferryError
from tesferry.v1.config_pb2 import KubernetesConfig
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import Phase
from tesferry.v1.stored_pb2 import TaskHead
from tesferry.v1.task_pb2 import State
from tesferry_kube import names, pods
from tesferry_kube.api import QuotaError, tolerating
from tesferry_kube.records import Record
from tesferry_planner.controller import cleanup, submissions
from tesferry_planner.controller.cleanup import Cleanup
from tesferry_planner.controller.diagnosis import Diagnosis, queued
from tesferry_planner.controller.lines import Lines, Standing
from tesferry_planner.controller.supervision import conclude, supervise
from tesferry_planner.controller.verification import Verifications
from tesferry_planner.controller.views import LiveView

# A submit that is not done by then is taken to have crashed. Its caller is still repeating it.
_SUBMIT_PATIENCE = timedelta(seconds=45)
# Time for a worker to exit by itself, and for a caller's release to make tidying up first needless.
_TIDY_DELAY = timedelta(seconds=10)
_RETRIED = "tesferry/retried"


class Reconciler:
    """Never give it one task on two threads at once. `wake` gets a record's name when it is due."""

    def __init__(
        self, section: KubernetesConfig, view: LiveView, wake: Callable[[str], None]
    ) -> None:
        self.lines = Lines(wake)
        self._view = view
        self._tidy_delay = min(_TIDY_DELAY, section.sweep_interval.ToTimedelta())
        self._verifications = Verifications(section, wake)
        self._clocks: dict[str, pods.StartClock] = {}

    def close(self) -> None:
        self._verifications.close()

    def forget(self, name: str) -> None:
        self.lines.leave(name)
        self._clocks.pop(name, None)
        self._verifications.stop(name)

    def reconcile(self, record: Record) -> bool:
        """Returns whether the passing of time alone may soon call for another step."""
        head = record.head
        if head.status.phase == Phase.PHASE_SUBMITTING:
            abandon_if_crashed(record)
            return True
        if record.has_ended:
            return self._clean_up(record)
        if head.HasField("hand_over"):
            self.lines.leave(record.name)
            self._verifications.ensure(record)
            if head.status.waiting.count:
                cleanup.delete_finished_worker(record, self._view)
            return True
        clock = self._clocks.setdefault(record.name, pods.StartClock(head))
        diagnosis = self._start(record, clock) if head.needs_job else self._supervise(record, clock)
        if not diagnosis:
            return False
        return not diagnosis.is_queued or clock.limits_queueing or head.HasField("lost_worker")

    def _start(self, record: Record, clock: pods.StartClock) -> Diagnosis:
        """Create the claims and the Job of a task that waits in line, if its turn has come."""
        head, name = record.head, record.name
        if self.lines.standing(name) != Standing.JOB_REFUSED:
            self._stand(record, Standing.NEEDS_JOB)
        since = (
            datetime.now(UTC) if head.executors_begun else head.status.create_time.ToDatetime(UTC)
        )
        reason = head.status.detail.partition(": ")[2]
        diagnosis = queued(reason, clock, since, lacks_quota=True)
        if head.status.state == State.CANCELING:
            diagnosis = Diagnosis(failure="was canceled")
        is_turn = self.lines.standing(name) == Standing.NEEDS_JOB or self.lines.take_retry(name)
        if not diagnosis.failure and is_turn and self.lines.is_next(name):
            diagnosis = self._create_job(record, diagnosis)
        if diagnosis.failure:
            conclude(record, diagnosis)
        return diagnosis

    def _create_job(self, record: Record, waiting: Diagnosis) -> Diagnosis:
        try:
            for each in submissions.first_objects(record.submission())[1]:
                if each["kind"] != "Secret":
                    record.own(each)
        except QuotaError as error:
            self._stand(record, Standing.JOB_REFUSED)
            conclude(record, Diagnosis(reason=str(error), lacks_quota=True))
            return waiting
        except TesferryError as error:
            if error.reason == Reason.REASON_UNAVAILABLE:
                raise
            return Diagnosis(failure=f"could not start: {str(error).rstrip('.')}")
        self._stand(record, Standing.NEEDS_POD)
        record.update(_has_job)
        return Diagnosis()

    def _supervise(self, record: Record, clock: pods.StartClock) -> Diagnosis | None:
        diagnosis = supervise(record, self._view, clock)
        if diagnosis and diagnosis.lacks_quota:
            self._await_pod(record, "worker")
        elif diagnosis and diagnosis.is_untried:
            self._stand(record, Standing.NEEDS_POD)
        else:
            self.lines.leave(record.name)
        return diagnosis

    def _clean_up(self, record: Record) -> bool:
        status, now = record.head.status, datetime.now(UTC)
        self._clocks.pop(record.name, None)
        self._verifications.stop(record.name)
        if now > status.expire_time.ToDatetime(UTC):
            record.update(cleanup.release)
        is_orderly = status.state in (State.COMPLETE, State.EXECUTOR_ERROR)
        is_fresh = now - status.end_time.ToDatetime(UTC) < self._tidy_delay
        if is_orderly and is_fresh and record.head.status.phase != Phase.PHASE_RELEASING:
            progress = Cleanup.UNDER_WAY
        else:
            progress = cleanup.tidy(record, self._view)
        if progress == Cleanup.POD_REFUSED:
            self._await_pod(record, "cleaner")
        else:
            self.lines.leave(record.name)
        return progress != Cleanup.DONE

    def _await_pod(self, record: Record, role: str) -> None:
        """Any change to a Job has its controller try again at once, whatever its back-off."""
        self._stand(record, Standing.POD_REFUSED)
        if self.lines.take_retry(record.name):
            change = {"metadata": {"annotations": {_RETRIED: datetime.now(UTC).isoformat()}}}
            # Without the right to patch, the Job controller's own back-off has to do.
            with tolerating(Reason.REASON_NOT_FOUND, Reason.REASON_ACCESS_DENIED):
                record.api.patch("Job", names.object_name(role, record.task_id), change)

    def _stand(self, record: Record, standing: Standing) -> None:
        demand = "cleaner" if record.has_ended else record.head.demand
        submitted = record.head.status.create_time.ToNanoseconds()
        self.lines.stand(record.name, demand, submitted, standing)


def abandon_if_crashed(record: Record) -> None:
    if datetime.now(UTC) - record.head.status.create_time.ToDatetime(UTC) > _SUBMIT_PATIENCE:
        record.update(cleanup.abandon)


def _has_job(head: TaskHead) -> None:
    head.needs_job = False
