"""`tesferry doctor` on real claims and RBAC."""

import json
import os

from tests.k8s.harness import TASKS
from tests.k8s.lab import local_config
from tests.support.processes import installed


def doctor(document, **variables):
    flags = "--config", "/dev/stdin", "--only", "cluster"
    environment = os.environ | variables
    return installed("tesferry", "doctor", *flags, input=json.dumps(document), env=environment)


def test_doctor_passes_the_planners_account_and_the_overlays_claims(lab):
    done = doctor(local_config())
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok    RBAC" in done.stdout
    assert "ok    claims" in done.stdout


def test_doctor_names_a_missing_claim(lab):
    document = local_config()
    volume = document["Kubernetes"]["Storage"]["volumes"][0]
    volume["persistentVolumeClaim"]["claimName"] = "never-made"
    done = doctor(document)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "FAIL  claims" in done.stdout
    assert '"never-made"' in done.stdout


def test_doctor_names_the_permissions_that_an_account_lacks(lab):
    done = doctor(local_config(), KUBECONFIG=lab.cluster.kubeconfig("default", TASKS))
    assert done.returncode == 1, done.stdout + done.stderr
    assert "FAIL  RBAC" in done.stdout
    assert f'jobs in namespace "{TASKS}"' in done.stdout
