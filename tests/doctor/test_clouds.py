import pytest

from tests.doctor.checkups import examine, failed
from tests.support.drs import drs_server
from tests.support.proxy import answer, fault_proxy


@pytest.mark.parametrize(
    "server", ["gcs_emulator", pytest.param("azurite", marks=pytest.mark.real)]
)
def test_a_bucket_is_listed_and_read_and_never_written(request, server):
    bucket = request.getfixturevalue(server).new_bucket()
    with fault_proxy(bucket.server.endpoint) as proxy:
        config = bucket.config(proxy.endpoint)
        if server == "azurite":
            config["AzureBlob"][0]["Container"] = bucket.name
        assert [examine(config)[check].status for check in ("listing", "reading")] == ["ok", "skip"]

        bucket.put("data", b"12")
        assert examine(config)["reading"].status == "ok"

        proxy.rule = lambda request: answer(403) if request.path.endswith("/data") else None
        assert failed(examine(config)) == ["reading"]

        proxy.rule = lambda request: answer(403)
        assert failed(examine(config)) == ["listing"]
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}


@pytest.mark.real
def test_an_archived_blob_does_not_fail_its_container(azurite):
    bucket = azurite.new_bucket()
    bucket.put("data", b"12")
    with fault_proxy(azurite.endpoint) as proxy:
        config = bucket.config(proxy.endpoint)
        config["AzureBlob"][0]["Container"] = bucket.name
        archived = answer(409, {"x-ms-error-code": "BlobArchived"})
        proxy.rule = lambda request: archived if request.path.endswith("/data") else None

        assert examine(config)["reading"].status == "skip"


def test_an_entry_without_credentials_fails_and_one_without_a_bucket_is_not_checked():
    found = examine({"GCS": [{"Bucket": "lab", "Endpoint": "http://127.0.0.1:1"}, {}]})

    assert "WorkloadIdentity" in found["listing"].remedy
    assert found["access"].status == "skip"


def test_a_drs_server_must_answer(mount):
    with drs_server(mount) as drs:
        assert examine(drs.config())["service-info"].status == "ok"

        drs.api.rule = lambda request: answer(200, body=b"<html>")
        assert failed(examine(drs.config())) == ["service-info"]
