import json

import pytest

from tests.doctor.checkups import examine, failed
from tests.support.ferry import mounted_config
from tests.support.processes import free_port
from tests.support.proxy import answer, fault_proxy


@pytest.mark.parametrize("objects", [[], ["a.txt"]])
def test_a_working_bucket_passes_and_is_only_read(bucket, objects):
    for key in objects:
        bucket.put(key, b"a")
    with fault_proxy(bucket.server.endpoint) as proxy:
        found = examine({"GenericS3": [bucket.entry(Endpoint=proxy.endpoint)]})
    assert [found[check].status for check in ("credentials", "listing", "HeadObject")] == ["ok"] * 3
    assert [request.method for request in proxy.requests] == ["GET", "HEAD"]


@pytest.mark.parametrize(
    ("method", "check", "permission"),
    [("GET", "listing", "s3:ListBucket"), ("HEAD", "HeadObject", "s3:GetObject")],
)
def test_a_denied_request_names_its_permission(moto, method, check, permission):
    bucket = moto.new_bucket()
    with fault_proxy(moto.endpoint, lambda r: answer(403) if r.method == method else None) as proxy:
        found = examine({"GenericS3": [bucket.entry(Endpoint=proxy.endpoint)]})
    assert failed(found) == [check]
    assert permission in found[check].remedy


@pytest.mark.real
def test_a_wrong_secret_fails_and_is_not_shown(minio, capsys):
    found = examine({"GenericS3": [minio.new_bucket().entry(Secret="mistyped-secret")]})
    assert failed(found) == ["listing", "HeadObject"]
    assert "mistyped-secret" not in "".join(capsys.readouterr())


def test_a_missing_bucket_fails(s3):
    found = examine({"GenericS3": [s3.entry(Bucket="never-made")]})
    assert failed(found) == ["listing"]
    assert "Create the bucket" in found["listing"].remedy


def test_missing_credentials_fail(moto):
    found = examine({"GenericS3": [moto.new_bucket().entry(Key="", Secret="")]})
    assert failed(found) == ["credentials"]
    assert "Set Key and Secret" in found["credentials"].remedy


def test_in_a_pod_the_remedy_for_missing_credentials_is_the_keys_secret(moto, monkeypatch):
    config = {"GenericS3": [moto.new_bucket().entry(Key="", Secret="")]}
    monkeypatch.setenv("TESFERRY_IMAGE", "tesferry")
    assert "verifier's Pod" in examine(config)["credentials"].remedy
    monkeypatch.delenv("TESFERRY_IMAGE")  # Only a planner's Pod has it.
    monkeypatch.setenv("TESFERRY_KEYS_FILE", "/absent/config.yaml")
    assert "the keys Secret" in examine(config)["credentials"].remedy


def test_helm_tests_pod_checks_only_the_entries_that_have_keys(moto, monkeypatch, tmp_path):
    keyed, by_role = moto.new_bucket(), moto.new_bucket()
    (tmp_path / "keys").write_text(json.dumps({"GenericS3": [keyed.entry()]}))
    monkeypatch.setenv("TESFERRY_IMAGE", "tesferry")
    monkeypatch.setenv("TESFERRY_KEYS_FILE", str(tmp_path / "keys"))
    absent = str(tmp_path / "only-in-the-sidecar")
    found = examine(
        {
            "GenericS3": [each.entry(Key="", Secret="") for each in (keyed, by_role)],
            "GCS": [{"Bucket": "lab", "Endpoint": "http://127.0.0.1:1", "CredentialsFile": absent}],
            "AzureBlob": [{"Account": "lab", "Container": "lab", "Endpoint": "http://127.0.0.1:1"}],
            "DRS": [{"Host": "drs.test", "Endpoint": "http://127.0.0.1:1", "TokenFile": absent}],
        }
    )
    assert failed(found) == []
    assert (found["listing"].status, found["credentials"].status) == ("ok", "skip")


def test_checks_that_need_an_unreachable_bucket_are_not_made(moto, mount):
    config = mounted_config(moto.new_bucket(), read=mount)
    config["GenericS3"][0]["Endpoint"] = f"http://127.0.0.1:{free_port()}"
    found = examine(config)
    assert failed(found) == ["listing"]
    assert "Endpoint" in found["listing"].remedy
    assert found["shows prefix"].status == "skip"


def test_a_policy_for_the_mounted_prefix_alone_is_enough(moto, mount):
    def only_ref(request):
        return None if "ref/" in request.path + request.query.get("prefix", "") else answer(403)

    config = mounted_config(moto.new_bucket(), read=mount)
    with fault_proxy(moto.endpoint, only_ref) as proxy:
        config["GenericS3"][0]["Endpoint"] = proxy.endpoint
        assert not failed(examine(config))


def test_a_disabled_entry_is_left_alone_and_one_without_a_bucket_is_not_passed(moto):
    found = examine({"GenericS3": [moto.entry(Bucket="never-made", Disabled=True), moto.entry()]})
    assert not failed(found)
    assert found["access"].status == "skip"
