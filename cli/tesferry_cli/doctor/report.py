"""Findings, printed as they are made: a line for each, and below a bad one its remedy."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

import click

from tesferry.errors import TesferryError, describe, from_os_error
from tesferry.v1.failure_pb2 import Failure

_CHECK_WIDTH = 16
_NEXT_SENTENCE = re.compile(r"(?<=\.) (?=[A-Z])")


class Status(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"
    SKIP = "skip"


_COLOURS = {Status.OK: "green", Status.WARN: "yellow", Status.FAIL: "red", Status.SKIP: "cyan"}


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    check: str
    text: str
    remedy: str


class Report:
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    @property
    def has_failures(self) -> bool:
        return any(finding.status is Status.FAIL for finding in self.findings)

    def add(self, finding: Finding) -> None:
        if not self.findings or self.findings[-1].subject != finding.subject:
            click.secho(finding.subject, bold=True)
        self.findings.append(finding)
        status = click.style(f"{finding.status:4}", fg=_COLOURS[finding.status])
        click.echo(f"  {status}  {finding.check:{_CHECK_WIDTH}}  {finding.text}")
        if finding.remedy:
            click.echo(f"        {'':{_CHECK_WIDTH}}  -> {finding.remedy}")

    def print_totals(self) -> None:
        count = Counter(finding.status for finding in self.findings)
        click.echo(
            f"\n{count[Status.OK]} passed, {count[Status.WARN]} warned, "
            f"{count[Status.FAIL]} failed, {count[Status.SKIP]} not checked."
        )


@dataclass(frozen=True)
class Section:
    """The findings about one bucket, mount or cluster."""

    report: Report
    subject: str

    @property
    def has_failures(self) -> bool:
        return any(
            (finding.subject, finding.status) == (self.subject, Status.FAIL)
            for finding in self.report.findings
        )

    def ok(self, check: str, text: str) -> None:
        self._add(Status.OK, check, text, "")

    def warn(self, check: str, text: str, remedy: str) -> None:
        self._add(Status.WARN, check, text, remedy)

    def fail(self, check: str, text: str, remedy: str) -> None:
        self._add(Status.FAIL, check, text, remedy)

    def skip(self, check: str, why: str, remedy: str) -> None:
        self._add(Status.SKIP, check, f"not checked: {why}", remedy)

    def relay(self, status: Status, check: str, problem: Failure | str, remedy: str = "") -> None:
        """One of tesferry's own messages, which give a cause and then a better remedy."""
        message = problem if isinstance(problem, str) else describe(problem)
        text, *better = _NEXT_SENTENCE.split(message, maxsplit=1)
        self._add(status, check, text, "".join(better) or remedy)

    @contextmanager
    def checking(self, check: str) -> Iterator[None]:
        """An error ends the block, and becomes this check's failure."""
        try:
            yield
        except (OSError, TesferryError) as error:
            cause = from_os_error(error) if isinstance(error, OSError) else error
            for problem in cause.failures:
                self.relay(Status.FAIL, check, problem)

    def within(self, seconds: float, checks: Callable[[], None]) -> None:
        """Run checks that a dead mount would block for good."""
        errors: list[Exception] = []

        def run() -> None:
            try:
                checks()
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(seconds)
        if errors:
            raise errors[0]
        if thread.is_alive():
            self.fail("mount", f"no answer in {seconds:g} s.", "Check its driver, and remount it.")

    def _add(self, status: Status, check: str, text: str, remedy: str) -> None:
        self.report.add(Finding(self.subject, status, check, text, remedy))
