"""The Python example, as a program of its own."""

import json
import subprocess
import sys

import pytest

import tesferry
from tesferry_cli.services import load_service
from tests.support.commands import shell
from tests.support.manual import REPOSITORY, page
from tests.support.services import config_of, serving

EXAMPLE = REPOSITORY / "examples/python/one_task.py"
RELEASED_EXAMPLE = REPOSITORY / "tests/golden/example-4b2c2d7.py"


@pytest.fixture
def run_example(bucket, tmp_path):
    def run(script, example=EXAMPLE):
        task = {
            "id": "python-1",
            "inputs": [{"url": bucket.put("word", "ahoy"), "path": "/in/word"}],
            "executors": [shell(script)],
            "outputs": [{"url": bucket.url("loud"), "path": "/out/word"}],
        }
        (tmp_path / "task.json").write_text(json.dumps(task))
        config = config_of({"GenericS3": [bucket.entry()]})
        services = [load_service(name, config) for name in ("planner", "transfer", "verifier")]
        with serving(*services) as address:
            arguments = [*[address] * 3, tmp_path / "task.json", tmp_path / "workspace"]
            command = [sys.executable, example, *arguments]
            return subprocess.run(command, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize("code", [0, 1])
def test_it_publishes_and_verifies_however_the_executor_ends(run_example, bucket, tmp_path, code):
    done = run_example(f"tr a-z A-Z < in/word > out/word; exit {code}")
    assert (done.returncode, done.stdout) == (code, f"{bucket.url('loud')}\n"), done.stderr
    assert bucket.get("loud") == b"AHOY"
    assert not (tmp_path / "workspace").exists()


def test_the_released_example_still_works(run_example, bucket):
    done = run_example("tr a-z A-Z < in/word > out/word", RELEASED_EXAMPLE)
    assert (done.returncode, done.stdout) == (0, f"{bucket.url('loud')}\n"), done.stderr
    assert bucket.get("loud") == b"AHOY"


def test_a_missing_output_raises_and_keeps_the_workspace(run_example, tmp_path):
    done = run_example("true")
    assert "IncompleteError: outputs[0]" in done.stderr
    assert (tmp_path / "workspace/in/word").exists()


def test_the_manual_shows_the_example_and_every_exception():
    manual = page("integration")
    (shown,) = manual.blocks("python")
    assert shown.text in EXAMPLE.read_text()
    (tree,) = manual.blocks("text")
    assert all(name in tree.text for name in tesferry.__all__ if name.endswith("Error"))


def test_the_client_prints_nothing_while_it_waits_for_a_service(tmp_path):
    script = (
        "import sys, tesferry; "
        "tesferry.Client(transfer=sys.argv[1], patience=0.5).remove_workspace('t', '/w')"
    )
    command = [sys.executable, "-c", script, f"unix:{tmp_path}/absent"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.stdout, "ServiceError" in done.stderr) == ("", True)
