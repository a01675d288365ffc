"""`tesferry doctor` on real claims and RBAC."""

import json
import os
import re

from tests.k8s.harness import TASKS, eventually, manifest
from tests.k8s.lab import local_config, pod_local_config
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
    assert "0 warned, 0 failed, 0 not checked" in done.stdout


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


def test_doctor_finds_the_rules_that_would_refuse_a_task(lab):
    def findings(name, *objects, level="baseline", **config):
        namespace = manifest("Namespace", name)
        namespace["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": level}
        lab.cluster.apply(namespace, manifest("ServiceAccount", "task"), *objects, namespace=name)
        eventually(
            lambda: all(
                each.get("status") for each in lab.cluster.objects("resourcequotas", "", name)
            )
        )
        document = pod_local_config(JobsNamespace=name, **config)
        return doctor(document, KUBECONFIG=lab.cluster.admin_path).stdout

    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim["storageClassName"] = "never-made"
    volume = {"ephemeral": {"volumeClaimTemplate": {"spec": claim}}}
    report = findings("doctor-strict", level="restricted", volume=volume)
    assert re.search("FAIL  admission .*violates PodSecurity", report), report
    assert re.search('FAIL  StorageClass .*"never-made"', report), report
    assert re.search('skip  keys .*"tesferry-keys"', report), report
    for name, hard in (("doctor-closed", {"pods": 0}), ("doctor-limits", {"limits.cpu": 4})):
        report = findings(name, manifest("ResourceQuota", "rule", spec={"hard": hard}))
        assert re.search("FAIL  admission .*quota: rule", report), report
