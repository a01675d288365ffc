"""A pattern's search is bounded, whatever the pattern and the workspace hold."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wcmatch import fnmatch

from tesferry import InvalidError, limits
from tesferry_transfer.outputs.wildcards import name_matcher
from tests.support.ferry import read_tree, reasons, running_ferry, write_tree

PIECES = [
    "*",
    "*",
    "?",
    "a",
    "b",
    ".",
    "]",
    "\\*",
    "\\[",
    "[ab]",
    "[!a]",
    "[*]",
    "[]a]",
    "[[:alpha:]*]",
]


@pytest.fixture
def publish(tmp_path):
    """Publishes the matches of a pattern in `tmp_path/job` to `tmp_path/share`."""
    (tmp_path / "share").mkdir()
    (tmp_path / "job").mkdir()
    volume = {"HostBasePath": "/shared", "ContainerBasePath": str(tmp_path / "share")}
    with running_ferry({"SharedVolume": volume}, tmp_path) as ferry:
        yield lambda pattern: ferry.publish(
            {"path": f"/job/{pattern}", "path_prefix": "/job", "url": "/shared/"}
        )


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=6),
    st.text("ab.*[]\n", min_size=1, max_size=6),
)
def test_the_matcher_agrees_with_wcmatch(pieces, name):
    pattern = "".join(pieces)
    expected = fnmatch.fnmatch(name, pattern, flags=fnmatch.CASE | fnmatch.DOTMATCH)
    is_hidden = name.startswith(".") and not pattern.startswith(".")
    assert bool(name_matcher(pattern).match(name)) == (expected and not is_hidden)


@settings(max_examples=300)
@given(st.text("*?[]!^-:\\a.(|)", min_size=1, max_size=12))
def test_any_component_compiles(component):
    assert not name_matcher(f"x{component}").match("y")


@pytest.mark.parametrize("piece", ["*a", "*?", "*[a*]", "**a"])
def test_many_stars_do_not_backtrack(publish, tmp_path, piece):
    for name in ("a" * 255, "a" * 254 + "b"):
        (tmp_path / "job" / name).touch()

    publish(piece * 40 + "*b").check()

    assert list(read_tree(tmp_path / "share")) == ["a" * 254 + "b"]


def test_links_that_multiply_a_directory_end_at_a_limit(publish, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_DIRECTORIES", 500)
    for name in "ab":
        (tmp_path / "job" / name).symlink_to(".")

    (failure,) = publish("*/" * 39 + "x").failures

    assert "more than 500 directories" in failure.message


@pytest.mark.parametrize(
    ("limit", "pattern", "counted"),
    [("PATTERN_COMPARISONS", "{a,b,c}*", "comparisons"), ("FILES_PER_CALL", "*/*", "names")],
)
def test_a_large_search_ends_at_a_limit(publish, tmp_path, monkeypatch, limit, pattern, counted):
    monkeypatch.setattr(limits, limit, 100)
    for number in range(60):
        (tmp_path / f"job/{number}/x").mkdir(parents=True)

    (failure,) = publish(pattern).failures

    assert f"more than 100 {counted}" in failure.message


def test_literal_alternatives_cost_one_comparison_each(publish, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_COMPARISONS", 2000)
    for number in range(1000, 1100):
        (tmp_path / f"job/{number}").touch()

    publish("{1..1000}").check()

    assert list(read_tree(tmp_path / "share")) == ["1000"]


@pytest.mark.parametrize("pattern", ["**/x", "*"])
def test_a_tree_that_is_too_deep_fails_and_is_not_skipped(publish, tmp_path, pattern):
    deepest = tmp_path.joinpath("job", *"d" * (limits.PATH_DEPTH + 1))
    deepest.mkdir(parents=True)
    (deepest / "x").touch()

    assert reasons(publish(pattern)) == ["LIMIT_EXCEEDED"]


def test_too_many_files_in_the_matched_directories_end_the_call(publish, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FILES_PER_CALL", 100)
    write_tree(tmp_path / "job/d", dict.fromkeys(map(str, range(100)), b""))

    with pytest.raises(InvalidError, match=r"^outputs: hold more than 100 files"):
        publish("*")
