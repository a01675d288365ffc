import json
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.real


@pytest.mark.timeout(400)
def test_py_tes_submits_watches_lists_and_cancels(start, engines, minio, tmp_path):
    bucket = minio.new_bucket()
    source, destination = bucket.put("words", b"quiet please\n"), bucket.url("loud")
    tes = start({"GenericS3": [bucket.entry()]})

    done = subprocess.run(
        [engines.python, Path(__file__).with_name("with_py_tes.py"), tes.url, source, destination],
        env={"PYTHONPATH": str(engines.new_py_tes)},
        capture_output=True,
        text=True,
        timeout=100,
    )

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "artifact": "tes",
        "ended": "COMPLETE",
        "printed": "QUIET PLEASE\n",
        "outputs": [[destination, 13]],
        "pages": [["COMPLETE"], ["CANCELED"]],
    }
    assert bucket.get("loud") == b"QUIET PLEASE\n"
    assert not list((tmp_path / "workspaces").iterdir())
