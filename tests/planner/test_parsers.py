from urllib.parse import unquote, urlsplit

from hypothesis import given
from hypothesis import strategies as st
from wcmatch import glob

from tesferry import InvalidError, limits
from tesferry.files import paths, patterns
from tesferry.storage import urls


def made_of(*pieces, min_size=0):
    return st.lists(st.sampled_from(pieces), min_size=min_size, max_size=12).map("".join)


PATHS = made_of("/", "/", ".", "..", "a", "a2", " ")
KEYS = made_of(*"/#?%; +@:é\n", "%20", "a")
NAMES = made_of(*"#?%; +@:é", "%20", "a", min_size=1)


@given(PATHS)
def test_a_normalised_path_is_absolute_plain_and_stable(text):
    path = paths.normalise(text)
    assert path.startswith("/")
    assert path == "/" or not {"", ".", ".."} & set(path[1:].split("/"))
    assert paths.normalise(path) == path


@given(PATHS.map(paths.normalise), PATHS.map(paths.normalise))
def test_containment_goes_by_whole_components(base, path):
    assert paths.contains(base, path) == (base in ("/", path, *paths.parents(path)))
    if (rest := paths.below(path, base)) is not None:
        assert paths.join(base, rest) == path


@given(KEYS)
def test_s3_keys_and_file_paths_are_literal(key):
    assert urls.s3_object(f"s3://lab/{key}") == ("lab", key)
    assert urls.file_path(f"file:///{key}") == urls.file_path(f"/{key}") == f"/{key}"


@given(NAMES, st.sampled_from(["", "/"]))
def test_a_child_url_keeps_its_name_and_the_query(name, slash):
    assert urls.s3_object(urls.child(f"s3://lab/d{slash}", name)).key == f"d/{name}"
    parts = urlsplit(urls.child(f"https://host/d{slash}?sig=a/b", name))
    assert (unquote(parts.path), parts.query) == (f"/d/{name}", "sig=a/b")


@given(st.sampled_from(["http", "https", "ftp"]), KEYS, KEYS, KEYS)
def test_redaction_hides_any_password_and_query(scheme, password, path, query):
    assert "CANARY" not in urls.redact(f"{scheme}://user:CANARY{password}CANARY@host/{path}")
    assert "CANARY" not in urls.redact(f"{scheme}://host/{path}?{query}CANARY")


@given(
    made_of("/", "a", "b", "*", "?", "[ab]", "{a,b}", "{a,a/b}", "**", min_size=1),
    made_of("/", "a", "b"),
)
def test_every_match_lies_below_the_literal_root(pattern, name):
    pattern, path = paths.normalise(pattern), paths.normalise(name)
    root = patterns.literal_root(pattern)
    assert not patterns.has_wildcard(root)
    assert paths.contains(root, pattern)
    if glob.globmatch(path, pattern, flags=glob.GLOBSTAR | glob.BRACE, limit=0):
        assert paths.contains(root, path)


@given(made_of(*"{},\\a/", "..", "{1..40}", "{a,b}"))
def test_brace_expansion_is_bounded_or_refused(pattern):
    try:
        count = len(patterns.alternatives(f"/{pattern}"))
    except InvalidError:
        assert "{" in pattern
    else:
        assert 1 <= count <= limits.BRACE_ALTERNATIVES
