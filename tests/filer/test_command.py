"""The filer as TESK's taskmaster calls it, and what the taskmaster reads back."""

import gzip
import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.ferry import read_tree, write_tree
from tests.support.processes import BIN, background, installed, wait_until
from tests.support.proxy import fault_proxy, stall
from tests.support.web import file_server

JOB = {"apiVersion": "batch/v1", "kind": "Job", "spec": {}, "env": [{"name": "A"}], "image": {}}
TASK = {
    "inputs": [{"path": "/in/a", "type": "FILE", "content": "Ørn\n", "name": None}],
    "outputs": None,
    "executors": [JOB],
    "resources": {"disk_gb": 0.1},
}


@pytest.mark.parametrize(
    "order", [("inputs", "DATA"), ("-d", "inputs", "DATA"), ("inputs", "FILE", "--debug")]
)
def test_data_is_json_or_a_gzip_file_and_debug_goes_anywhere(pod, tmp_path, order):
    (tmp_path / "JSON_INPUT.gz").write_bytes(gzip.compress(json.dumps(TASK).encode()))
    given = {"DATA": json.dumps(TASK, ensure_ascii=False), "FILE": tmp_path / "JSON_INPUT.gz"}

    ended = installed("filer", *(given.get(word, word) for word in order))

    assert (ended.returncode, ended.stderr) == (0, "")
    assert pod.files() == {"in/a": "Ørn\n".encode()}
    assert ("/in/a" in ended.stdout) == bool(ended.stdout) == (len(order) == 3)


@pytest.mark.parametrize("arguments", [(), ("inputs",), ("both", "{}"), ("inputs", "{}", "-x")])
def test_a_usage_error_exits_with_2(arguments):
    assert installed("filer", *arguments).returncode == 2


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("{", "not a JSON object"),
        ("/absent/task.gz", "No such file"),
        ('{"inputs": {}}', "inputs: must be a list"),
        ('{"inputs": [{"path": "/in/a"}]}', "inputs[0]: it has no url"),
        ('{"inputs": [{"path": "a", "content": ""}]}', "must be absolute"),
        ('{"inputs": [{"path": "/a\\u0000", "content": ""}]}', "NUL"),
        ('{"inputs": [{"path": "/a", "url": "swift://b/k"}]}', "s3, http, https, ftp, file"),
        ('{"inputs": [{"path": "/a", "url": "file:///shared2/x"}]}', "not on the shared volume"),
    ],
)
def test_bad_data_exits_with_1_and_says_why_on_stdout(pod, data, words):
    ended = installed("filer", "inputs", data)

    assert (ended.returncode, ended.stderr, pod.files()) == (1, "", {})
    assert words in ended.stdout


def test_an_empty_or_absent_list_succeeds(pod):
    assert pod.stage() == ""
    assert pod.report(outputs=None) == []


def test_entries_take_effect_in_order_up_to_the_first_failure(pod):
    write_tree(pod.shared, {"d/a": b"listed", "d/b": b"listed"})

    log = pod.stage(
        {"url": "/shared/d", "path": "/in", "type": "DIRECTORY"},
        {"content": "later", "path": "/in/a"},
        {"url": "/shared/gone", "path": "/in/gone"},
        {"content": "never", "path": "/in/c"},
        status=1,
    )

    assert pod.files() == {"in/a": b"later", "in/b": b"listed"}
    assert "inputs[2]" in log


def test_content_wins_unless_it_is_empty_beside_a_url(pod):
    write_tree(pod.shared, {"f": b"stored"})

    pod.stage(
        {"path": "/in/both", "url": "/shared/f", "content": "inline"},
        {"path": "/in/empty", "url": "/shared/f", "content": ""},
        {"path": "/in/null", "url": "/shared/f", "content": None},
        {"path": "/../in/./bare", "content": ""},
    )

    expected = {"both": b"inline", "empty": b"stored", "null": b"stored", "bare": b""}
    assert read_tree(pod.root / "in") == expected


def test_the_report_lists_outputs_then_matches_then_files_before_directories(pod):
    pod.make({"/o/f": b"123", "/o/d/z": b"", "/o/d/a/x": b"1", "/o/d/a.b/y": b"1"})
    pod.make({"/o/g/m1/s/x": b"", "/o/g/m1/z": b"", "/o/g/m2": b"12", "/o/g/m0": b""})

    report = pod.report(
        {"path": "/o/f", "url": "/shared/f", "type": "FILE", "path_prefix": "/o"},
        {"path": "/o/d/", "url": "/shared/d", "type": "DIRECTORY"},
        {"path": "/o/none*", "path_prefix": "/o", "url": "/shared/n", "type": "FILE"},
        {"path": "/o/g/m*", "path_prefix": "/o/", "url": "/shared/w", "type": "FILE"},
    )

    rows = [(0, "", 3), (1, "z", 0), (1, "a/x", 1), (1, "a.b/y", 1)]
    rows += [(3, "g/m0", 0), (3, "g/m1/z", 0), (3, "g/m1/s/x", 0), (3, "g/m2", 2)]
    assert report == [{"output": o, "relative": r, "size_bytes": str(s)} for o, r, s in rows]
    assert (pod.shared / "w/g/m2").read_bytes() == b"12"


def test_a_long_report_keeps_the_first_files_that_fit(pod):
    names = [f"{number:03}{'é' * 100}" for number in range(200)]
    pod.make({f"/o/{name}": b"" for name in names} | {"/p/f": b""})

    log = pod.publish({"path": "/o", "url": "/shared/o"}, {"path": "/p/f", "url": "/shared/f"})

    text = log.splitlines()[-1].partition(" ")[2]
    kept = [record["relative"] for record in json.loads(text)]
    assert 99_000 < len(text.encode()) <= 100_000
    assert kept == names[: len(kept)]
    assert len(read_tree(pod.shared)) == 201


def test_a_missing_output_fails_without_a_report_unless_the_task_allows_it(pod):
    pod.make({"/o/sure": b"1"})
    outputs = {"path": "/o/maybe", "url": "/shared/maybe"}, {"path": "/o/sure", "url": "/shared/s"}

    assert "TESK_OUTPUT_FILE_LOGS" not in pod.publish(*outputs, status=1)
    assert read_tree(pod.shared) == {}

    report = pod.report(*outputs, resources={"backend_parameters": {"missing_outputs": "warn"}})
    assert [record["output"] for record in report] == [1]

    unset = {"backend_parameters": {"missing_outputs": ""}}
    assert len(pod.report(outputs[1], resources=unset)) == 1


@pytest.mark.parametrize(
    ("path", "url", "expected"),
    [
        ("/o/*.txt", "file:///shared/new/*.txt", ["new/a.txt", "new/b.txt"]),
        ("/o/*.txt", "/shared/there", ["there/a.txt", "there/b.txt"]),
        ("/o/s*", "/shared/new/", ["new/sub/c.txt"]),
        ("/o/*/c.txt", "/shared/renamed", ["renamed"]),
        ("/o/a.txt", "/shared/there", ["there/a.txt"]),
        ("/o/[a].bin", "/shared/literal", ["literal"]),
        ("/o/sub", "/shared/there", ["there/c.txt"]),
        ("/o/*.none", "/shared/there", []),
    ],
)
def test_a_shared_file_output_is_a_glob_without_a_prefix(pod, path, url, expected):
    pod.make(
        dict.fromkeys(["/o/a.txt", "/o/b.txt", "/o/.h.txt", "/o/[a].bin", "/o/sub/c.txt"], b"")
    )
    (pod.shared / "there").mkdir()

    report = pod.report({"path": path, "url": url, "type": "FILE"})

    assert (sorted(read_tree(pod.shared)), len(report)) == (expected, len(expected))


def test_several_matches_do_not_overwrite_one_file(pod):
    pod.make({"/o/a": b"1", "/o/b": b"2"})

    assert "matches 2 names" in pod.publish({"path": "/o/*", "url": "/shared/one"}, status=1)
    assert read_tree(pod.shared) == {}


@pytest.mark.parametrize("leak", ["link out", "link to a secret", "directory with a secret"])
def test_with_paths_as_they_are_only_the_tasks_own_files_are_published(pod, monkeypatch, leak):
    pod.make({"/in/f": b"input", "/o/own": b"own", "/other/f": b"CANARY"})
    pod.make({"/in/.netrc": b"CANARY", "/o/aws/credentials": b"CANARY"} if "secret" in leak else {})
    if "secret" in leak:
        pod.make({"/o/keys": b"# CANARY\n{}"})
        monkeypatch.setenv("TESFERRY_KEYS_FILE", str(pod.root / "o/keys"))
    monkeypatch.setenv("FILER_TASK_ROOT", "/")
    monkeypatch.setenv("HOME", str(pod.root / "in"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(pod.root / "o/aws/credentials"))
    (pod.root / "o/input").symlink_to(pod.root / "in/f")
    if leak.startswith("link"):
        (pod.root / "o/l").symlink_to("../other/f" if leak == "link out" else "../in/.netrc")

    output = {"path": f"{pod.root}/o", "url": "/shared/o", "type": "DIRECTORY"}
    pod.publish(output, inputs=[{"path": f"{pod.root}/in/f", "type": "FILE"}], status=1)

    assert read_tree(pod.shared) == {"o/own": b"own", "o/input": b"input"}


@pytest.fixture
def stalling(pod):
    """An input whose first download stalls."""
    write_tree(pod.shared, {"f": b"whole"})
    with file_server(pod.shared) as server, fault_proxy(server.endpoint) as proxy:
        proxy.rule = lambda _: stall(2) if len(proxy.requests) == 1 else None
        yield proxy, {"url": f"{proxy.endpoint}/f", "path": "/in/f"}


def test_filer_http_timeout_ends_a_silent_connection(pod, stalling, monkeypatch):
    proxy, entry = stalling
    monkeypatch.setenv("FILER_HTTP_TIMEOUT", "soon")
    assert "FILER_HTTP_TIMEOUT" in pod.stage(entry, status=1)

    monkeypatch.setenv("FILER_HTTP_TIMEOUT", "2.9")  # The second request must succeed within it.
    pod.stage(entry)

    assert (pod.files(), len(proxy.requests)) == ({"in/f": b"whole"}, 2)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_leaves_nothing_once_it_is_retried(pod, stalling, stop):
    proxy, entry = stalling
    command = BIN / "filer", "inputs", json.dumps({"inputs": [entry]})
    with background(*command, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: proxy.requests)
        process.send_signal(stop)
        assert process.wait(30) == (1 if stop == signal.SIGTERM else -stop)
    assert len(os.listdir(pod.root / "in")) == (stop == signal.SIGKILL)
    assert "in/f" not in pod.files()

    pod.stage(entry)

    assert pod.files() == {"in/f": b"whole"}


def test_start_up_imports_nothing_heavy():
    heavy = {"grpc", "boto3", "botocore", "kubernetes", "tesferry_planner"}
    code = "import sys, tesferry_cli.filer; print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert heavy.isdisjoint(modules)
    assert "tesferry_transfer.engine" in modules
