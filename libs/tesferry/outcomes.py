"""What the client's streaming calls add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from tesferry.errors import IncompleteError
from tesferry.v1.failure_pb2 import Failure
from tesferry.v1.task_pb2 import FileType, OutputFileLog
from tesferry.v1.transfer_pb2 import FileResult
from tesferry.v1.verifier_pb2 import VerifyRequest, VerifyResponse


@dataclass
class Outcome:
    """Single files fail without ending a call, so their failures are values, until `check`."""

    failures: list[Failure] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def check(self) -> Self:
        """Raise IncompleteError if anything failed."""
        if self.failures:
            raise IncompleteError.from_failures(self.failures)
        return self


@dataclass
class Copied(Outcome):
    """`types` gives what each entry turned out to be, by its normalised container path."""

    types: dict[str, FileType.ValueType] = field(default_factory=dict)

    def record(self, results: Iterable[FileResult], entry_paths: set[str]) -> None:
        for result in results:
            if result.HasField("failure"):
                self.failures.append(result.failure)
            if result.warning:
                self.warnings.append(result.warning)
            if result.type and result.path in entry_paths:
                self.types[result.path] = result.type


@dataclass
class Staging(Copied):
    """The outcome of StageInputs."""


@dataclass
class Publication(Copied):
    """The outcome of PublishOutputs. Store `proof` to verify from another process."""

    proof: VerifyRequest = field(default_factory=VerifyRequest)


@dataclass
class Verification(Outcome):
    """The outcome of Verify. `outputs` is the task's output log: the verified files, by path."""

    complete: bool = False
    outputs: list[OutputFileLog] = field(default_factory=list)

    def record(self, response: VerifyResponse) -> None:
        self.warnings += response.warnings
        for verdict in response.verdicts:
            if verdict.HasField("failure"):
                self.failures.append(verdict.failure)
            else:
                self.outputs.append(
                    OutputFileLog(url=verdict.url, path=verdict.path, size_bytes=verdict.size_bytes)
                )
        if response.HasField("task_verdict"):
            self.outputs.sort(key=lambda output: (output.path, output.url))
            self.complete = response.task_verdict.complete
            if not self.complete:
                self.failures.append(response.task_verdict.failure)
