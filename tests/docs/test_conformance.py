"""Each row of the conformance page has evidence, and that evidence exists."""

import ast
import re
from functools import cache

import pytest

from tests.support.manual import REPOSITORY, page

HEADER = "| Behaviour | Evidence |"
TEST = re.compile(r"`([^`\s]+)::([^`\s]+)`")
REASON = re.compile(r"\*\*Differs:\*\* [^|]{30,}")


def rows(text):
    lines = (line for line in text.splitlines() if line.startswith("|"))
    return [line for line in lines if line != HEADER and line.strip("|- ")]


@cache
def functions_in(path):
    file = REPOSITORY / path
    if not (file.is_file() and file.match("test_*.py")):
        return set()
    body = ast.parse(file.read_bytes()).body
    return {node.name for node in body if isinstance(node, ast.FunctionDef)}


def problems(row):
    _, *cells, _ = row.split("|")
    if len(cells) != 2 or not cells[0].strip():
        return ["it is not a behaviour and its evidence"]
    if not (TEST.search(cells[1]) or REASON.search(cells[1])):
        return ["it has neither a test nor a reason"]
    return [
        f"{path}::{name} is no test"
        for path, name in TEST.findall(row)
        if not name.startswith("test_") or name not in functions_in(path)
    ]


def test_every_row_has_a_reason_or_tests_that_exist():
    found = {row: problems(row) for row in rows(page("conformance").text)}
    assert found
    assert {row: why for row, why in found.items() if why} == {}


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("| It works | |", "neither"),
        ("| It works | **Differs:** yes |", "neither"),
        ("| It works |", "not a behaviour"),
        ("| It works | `tests/docs/test_absent.py::test_it` |", "no test"),
        ("| It works | `tests/docs/test_conformance.py::test_absent` |", "no test"),
        ("| It works | `tests/docs/test_conformance.py::rows` |", "no test"),
    ],
)
def test_a_row_without_evidence_is_noticed(row, complaint):
    (line,) = rows(f"{HEADER}\n|---|---|\n{row}\n")
    (problem,) = problems(line)
    assert complaint in problem
