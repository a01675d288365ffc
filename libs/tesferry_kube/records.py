"""A task's state in the cluster: its status in a ConfigMap, and its payloads in Secrets."""

import base64
import gzip
import secrets
from collections.abc import Callable, Iterable, Iterator
from copy import copy, deepcopy
from datetime import UTC, datetime
from typing import Self, TypeVar

import structlog
from google.protobuf.message import Message

from tesferry import limits
from tesferry.errors import ClusterError, quoted
from tesferry.process.cancellation import CancelToken
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.planner_pb2 import Phase, TaskTrace
from tesferry.v1.stored_pb2 import Checkpoint, Chunks, HandOver, LiveReport, Submission, TaskHead
from tesferry.v1.task_pb2 import State
from tesferry_kube import head_format, names
from tesferry_kube.api import Api, Object, QuotaError, tolerating
from tesferry_kube.templates import merged

M = TypeVar("M", bound=Message)
log = structlog.get_logger()

VERSION = 1
HEADS = {names.ROLE: "task"}
_TAG = "tesferry/chunks"
_CHUNK_BYTES = limits.MIB // 2
_FIRST_PLAN_CHUNK = "planx0"
_LIVE_REPORT = "live"
_QUOTA_RETRY_SECONDS = 5


class Record:
    """One task. `head` is as it was last read or written, and only `update` changes it."""

    def __init__(self, api: Api, config_map: Object) -> None:
        self.api = api
        self._adopt(config_map)
        self.task_id = self.head.status.task_id
        self.owned = {names.OWNER: config_map["metadata"]["uid"]}

    @classmethod
    def find(cls, api: Api, task_id: str) -> Self | None:
        found = api.get("ConfigMap", names.object_name("task", task_id))
        return cls(api, found) if found and _is_head(found) else None

    @classmethod
    def require(cls, api: Api, task_id: str) -> Self:
        if record := cls.find(api, task_id):
            return record
        raise _gone(task_id)

    @classmethod
    def each(cls, api: Api, config_maps: Iterable[Object]) -> Iterator[Self]:
        """The tasks that this release can read."""
        for config_map in config_maps:
            try:
                yield cls(api, config_map)
            except ClusterError as error:
                log.warning("skipping a task", cause=str(error))

    @property
    def has_ended(self) -> bool:
        return self.head.status.HasField("end_time")

    @property
    def name(self) -> str:
        return str(self._stored["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self._stored["metadata"]["uid"])

    @property
    def resource_version(self) -> int:
        return int(self._stored["metadata"]["resourceVersion"])

    def follow(self, every: int, cancel: CancelToken | None = None) -> Iterator[None]:
        """Bring `head` up to date at each change, and `every` few seconds."""
        for found in self.api.follow("ConfigMap", self.name, every, cancel):
            # The watch also brings back what `update` has already gone beyond.
            if not found or int(found["metadata"]["resourceVersion"]) > self.resource_version:
                self._adopt_if_same(found)
            yield

    def reread(self) -> Self:
        """An up-to-date copy."""
        latest = copy(self)
        latest.refresh()
        return latest

    def refresh(self) -> None:
        self._adopt_if_same(self.api.get("ConfigMap", self.name))

    def update(self, change: Callable[[TaskHead], object]) -> None:
        """Apply `change` to the latest head, again and again until no other writer interferes."""
        while True:
            head = deepcopy(self.head)
            change(head)
            if head == self.head:
                return
            _note_new_phase(self.head, head)
            if stored := self.api.replace(head_format.write(head, self._stored)):
                self._adopt(stored)
                return
            self.refresh()

    def own(self, manifest: Object) -> None:
        """Create an object for this task. One of that name must already be this task's."""
        kind, name = manifest["kind"], manifest["metadata"]["name"]
        if self.api.create(self.marked(manifest)):
            return
        found = self.api.get(kind, name)
        if not (found and self.owns(found)):
            raise name_taken(kind, name, found)

    def marked(self, manifest: Object) -> Object:
        """With the labels and the reference that make it this task's."""
        stamp: Object = {"metadata": {"labels": self.owned}}
        if manifest["kind"] == "Job":
            stamp["spec"] = {"template": deepcopy(stamp)}
        if manifest["kind"] != "PersistentVolume":
            head = {key: self._stored["metadata"][key] for key in ("name", "uid")}
            owner = {"apiVersion": "v1", "kind": "ConfigMap", **head}
            stamp["metadata"]["ownerReferences"] = [owner]
        return merged(manifest, stamp)

    def owns(self, found: Object) -> bool:
        return bool(self.owned.items() <= found["metadata"].get("labels", {}).items())

    def get_owned(self, kind: str, part: str) -> Object | None:
        found = self.api.get(kind, names.object_name(part, self.task_id))
        return found if found and self.owns(found) else None

    def store(self, message: Message, cancel: CancelToken | None = None) -> Chunks:
        """Put a message in new Secrets. It counts once a head points to them.

        Records of queued tasks can fill a quota on Secrets, and only a task's end makes room. So
        a refused message goes into a Secret that the task has, or if that fails, waits.
        """
        tag = f"checkpoint{secrets.token_hex(4)}"
        chunks, manifests = chunked(message, tag, self.task_id, self.api.namespace)
        while True:
            try:
                for manifest in manifests:
                    self.own(manifest)
                return chunks
            except QuotaError as error:
                if len(manifests) == 1 and self._put_beside_plan(
                    tag, manifests[0]["data"]["chunk"]
                ):
                    return Chunks(tag=tag)
                log.warning("a checkpoint waits for quota", cause=str(error))
                (cancel or CancelToken()).sleep(_QUOTA_RETRY_SECONDS)
                self.refresh()
                if self.has_ended or self.head.status.state == State.CANCELING:
                    raise

    def discard(self, chunks: Chunks) -> None:
        if chunks.count:
            self.api.delete_all("Secret", self.owned | {_TAG: chunks.tag})
        elif chunks.tag:
            self._put_beside_plan(chunks.tag, None)

    def submission(self) -> Submission:
        """A team's Pods can rewrite theirs, so a planner takes no volume or identity from it."""
        submission = self._load(lambda head: head.submission, Submission)
        if config := self.api.team_config:
            layout = submission.config.kubernetes.layout
            submission.config.CopyFrom(config)
            submission.config.kubernetes.layout = layout
            submission.task.id = submission.plan.task_id = self.task_id
            submission.plan.team = self.api.team
        return submission

    def checkpoint(self) -> Checkpoint:
        return self._load(lambda head: head.checkpoint, Checkpoint)

    def store_live_report(self, report: LiveReport) -> bool:
        """Returns False if there is no room or no right to."""
        packed = gzip.compress(report.SerializeToString(), 1)
        return self._put_beside_plan(_LIVE_REPORT, base64.b64encode(packed).decode())

    def live_report(self) -> LiveReport:
        """The latest one that any worker stored, or an empty one."""
        packed = self._stored_at(_FIRST_PLAN_CHUNK, _LIVE_REPORT)
        return LiveReport.FromString(gzip.decompress(packed))

    def delete(self) -> None:
        self.api.delete_all("Secret", self.owned)
        self.api.delete("ConfigMap", self._stored["metadata"])

    def _put_beside_plan(self, key: str, value: str | None) -> bool:
        """Returns False if the Secret is full or immutable, or the Role does not allow it."""
        with tolerating(Reason.REASON_REJECTED, Reason.REASON_ACCESS_DENIED):
            name = names.object_name(_FIRST_PLAN_CHUNK, self.task_id)
            self.api.patch("Secret", name, {"data": {key: value}})
            return True
        return False

    def _load(self, pointer: Callable[[TaskHead], Chunks], kind: type[M]) -> M:
        while True:
            chunks = pointer(self.head)
            if (packed := self._packed(chunks)) is not None:
                return kind.FromString(gzip.decompress(packed))
            self.refresh()  # A worker deletes a checkpoint once it has stored the next.
            if pointer(self.head) == chunks:
                raise ClusterError(
                    Reason.REASON_NOT_FOUND,
                    f"the Secrets of task {quoted(self.task_id)} were deleted. Release it.",
                )

    def _packed(self, chunks: Chunks) -> bytes | None:
        """None as soon as a piece is missing, however many the head says that there are."""
        if chunks.tag and not chunks.count:
            return self._stored_at(_FIRST_PLAN_CHUNK, chunks.tag) or None
        pieces = []
        for number in range(chunks.count):
            if not (piece := self._stored_at(f"{chunks.tag}x{number}", "chunk")):
                return None
            pieces.append(piece)
        return b"".join(pieces)

    def _stored_at(self, part: str, key: str) -> bytes:
        return base64.b64decode((self.get_owned("Secret", part) or {}).get("data", {}).get(key, ""))

    def _adopt_if_same(self, found: Object | None) -> None:
        if not found or found["metadata"]["uid"] != self.owned[names.OWNER]:
            raise _gone(self.task_id)
        self._adopt(found)

    def _adopt(self, config_map: Object) -> None:
        """A team's Pods can write their heads, and must not pass one off as another team's."""
        head, name = head_format.read(config_map), config_map["metadata"]["name"]
        if name != names.object_name("task", head.status.task_id):
            message = f"ConfigMap {quoted(name)} was given another task's id. Delete it."
            raise ClusterError(Reason.REASON_REJECTED, message)
        head.status.team = self.api.team or head.status.team
        self._stored, self.head = config_map, head


def end(head: TaskHead, state: State.ValueType, cause: str = "") -> None:
    """Make a head final, unless it is. A task that was asked to stop ends CANCELED.

    `cause` is why its worker says that it failed.
    """
    status = head.status
    if status.HasField("end_time"):
        return
    if status.state == State.CANCELING:
        state, head.status.keeps_workspace = State.CANCELED, False
    if state != State.SYSTEM_ERROR:
        status.ClearField("interruption")
    elif head.cause:
        has_begun = status.phase > Phase.PHASE_QUEUED
        head.trace.failure.reason = (
            Reason.REASON_UNAVAILABLE if has_begun else Reason.REASON_REJECTED
        )
    head.waits_for_quota = head.needs_job = False
    status.state, status.phase = state, Phase.PHASE_ENDED
    status.detail = "" if state == State.CANCELED else cause or head.cause
    status.ClearField("waiting")
    now = datetime.now(UTC)
    status.end_time.FromDatetime(now)
    status.expire_time.FromDatetime(now + head.record_ttl.ToTimedelta())


def set_checkpoint(head: TaskHead, chunks: Chunks, trace: TaskTrace) -> None:
    """Point to a stored checkpoint, and copy its totals to where they cost no request to read."""
    head.checkpoint.CopyFrom(chunks)
    for kept, whole in ((head.trace.inputs, trace.inputs), (head.trace.outputs, trace.outputs)):
        del kept.totals[:]
        kept.totals.extend(whole.totals)
    if trace.failure.reason:
        head.trace.failure.reason = trace.failure.reason
        head.trace.failed_phase = trace.failed_phase


def hand_over(head: TaskHead, *, needs_workspace: bool) -> None:
    """Leave verification to the controller, in the write that stores the receipts."""
    head.hand_over.CopyFrom(HandOver(needs_workspace=needs_workspace))
    head.worker, head.status.phase, head.status.detail = "", Phase.PHASE_VERIFYING, ""


def head_manifest(head: TaskHead, namespace: str) -> Object:
    metadata = names.metadata("task", head.status.task_id, namespace)
    return head_format.write(head, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})


def chunked(
    message: Message, tag: str, task_id: str, namespace: str
) -> tuple[Chunks, list[Object]]:
    packed = gzip.compress(message.SerializeToString(deterministic=True), 6, mtime=0)
    manifests = []
    for number, start in enumerate(range(0, len(packed), _CHUNK_BYTES)):
        metadata = names.metadata("record", task_id, namespace)
        part = f"{tag}x{number}"
        metadata["name"] = names.object_name(part, task_id)
        metadata["labels"][_TAG] = tag
        manifest = secret_manifest(metadata, "chunk", packed[start : start + _CHUNK_BYTES])
        manifests.append(manifest | {"immutable": part != _FIRST_PLAN_CHUNK})
    return Chunks(tag=tag, count=len(manifests)), manifests


def secret_manifest(metadata: Object, key: str, value: bytes) -> Object:
    data = {key: base64.b64encode(value).decode()}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "immutable": True,
        "data": data,
    }


def name_taken(kind: str, name: str, found: Object | None) -> ClusterError:
    """The error for a name that another's object had a moment ago, and may still have."""
    subject = f"{kind} {quoted(name)}"
    if not found or "deletionTimestamp" in found["metadata"]:
        return ClusterError(Reason.REASON_UNAVAILABLE, f"{subject} is being deleted. Try again.")
    return ClusterError(
        Reason.REASON_CONFLICT,
        f"{subject} exists already, and is not this task's. Choose another task id.",
    )


def _note_new_phase(old: TaskHead, new: TaskHead) -> None:
    phase = new.status.phase
    if phase > old.status.phase and Phase.PHASE_STAGING <= phase <= Phase.PHASE_VERIFYING:
        new.trace.phases.add(phase=phase).time.GetCurrentTime()


def _is_head(config_map: Object) -> bool:
    return bool(HEADS.items() <= config_map["metadata"].get("labels", {}).items())


def _gone(task_id: str) -> ClusterError:
    return ClusterError(
        Reason.REASON_NOT_FOUND,
        f"there is no task {quoted(task_id)}. It was never submitted, or has been released.",
    )
