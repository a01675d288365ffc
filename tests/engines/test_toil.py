import json
import signal

import pytest

from tests.engines.install import python_environment
from tests.engines.lab import WORKFLOWS
from tests.support.proxy import answer, fault_proxy
from tests.support.s3 import KEY, REGION, SECRET, moto_server

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

# Toil asks a registry about any image whose tag lacks its own commit.
APPLIANCE = "localhost/toil:9.6.0-6793fc7f112785e13a229691d6de23225e73339e"


@pytest.fixture(scope="module")
def toil():
    return python_environment("toil")


@pytest.fixture
def store(loopback_only):
    """Toil sets up a job store with calls that MinIO lacks. moto refuses just one of them."""

    def rule(request):
        return answer(200) if "encryption" in request.query else None

    with moto_server() as moto, fault_proxy(moto.endpoint, rule) as proxy:
        yield proxy


def test_toil_scatters_fails_and_cancels(toil, store, lab):
    tes = lab.start_gateway(image=toil)
    job_store = {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": store.endpoint,
        "TOIL_AWS_ZONE": f"{REGION}a",
    }

    def squares(name, **inputs):
        (lab.share / "inputs.json").write_text(json.dumps(inputs))
        command = [
            *(toil / "bin/toil-cwl-runner", "--batchSystem", "tes", "--tesEndpoint", tes.url),
            *("--jobStore", f"aws:{REGION}:{name}", "--outdir", lab.share / name),
            *(word for variable in job_store for word in ("--setEnv", variable)),
            *("--retryCount", "0", "--disableCaching", "--defaultDisk", "10M"),
            *(WORKFLOWS / "squares.cwl", "inputs.json"),
        ]
        login = {"TOIL_TES_USER": "ada", "TOIL_TES_PASSWORD": tes.key}
        own = {"TOIL_APPLIANCE_SELF": APPLIANCE, "PYTHONDONTWRITEBYTECODE": ""}
        path = {"PATH": f"{toil}/bin:/usr/bin:/bin"}
        return lab.run(command, job_store | login | own | path)

    assert squares("scatter", numbers=[2, 3], before="true").wait() == 0
    assert sorted(file.read_text() for file in (lab.share / "scatter").iterdir()) == ["4\n", "9\n"]
    assert lab.final_states() == {"COMPLETE": 2}

    run = squares("failure", numbers=[1, 2], before='[ "$1" = 2 ] || exit 3; sleep 600')
    lab.wait_while(run, lambda: "exited with status: 3" in run.output)
    run.process.send_signal(signal.SIGINT)
    assert run.wait() != 0
    assert lab.final_states() == {"COMPLETE": 2, "EXECUTOR_ERROR": 1, "CANCELED": 1}
