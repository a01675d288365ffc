"""Store credentials go to the endpoints of the service's own config, whatever a plan says."""

import ssl
from urllib.parse import urlsplit

import pytest
import trustme

from tests.support.ferry import mounted_config, reasons, running_ferry
from tests.support.proxy import answer, fault_proxy


@pytest.fixture
def decoy(moto):
    """A server that no config names."""
    with fault_proxy(moto.endpoint, lambda request: answer(404)) as server:
        yield server


def test_a_plan_cannot_name_an_endpoint(moto, decoy, tmp_path):
    bucket = moto.new_bucket()
    config = mounted_config(bucket, write=tmp_path)
    config["GenericS3"].append(moto.entry())
    config["Transfer"] = {"Attempts": 1}
    with running_ferry(config, tmp_path / "workspace") as ferry:
        ferry.make({"/out/f": b"1"})
        plan = ferry.plan(outputs=[{"path": "/out/f", "url": bucket.url("results/f")}])
        plan.s3_write_mounts[0].endpoint = decoy.endpoint
        host = urlsplit(decoy.endpoint).netloc
        for name in (host, f"{bucket.name}@{host}", f"{host}#", f"/{host}"):
            plan.outputs.add(path="/out/f", url=f"s3://{name}/f")

        publication = ferry.client.publish(plan, ferry.workspace)

    assert len(publication.failures) == 4
    assert bucket.keys() == ["results/f"]
    assert decoy.requests == []


@pytest.mark.parametrize("status", [301, 307])
def test_a_store_cannot_redirect_signed_requests_elsewhere(moto, decoy, tmp_path, status):
    bucket, elsewhere = moto.new_bucket(), urlsplit(decoy.endpoint).netloc
    headers = {"Location": f"{decoy.endpoint}/f", "x-amz-bucket-region": "eu-west-1"}
    body = f"<Error><Code>PermanentRedirect</Code><Endpoint>{elsewhere}</Endpoint></Error>".encode()
    with fault_proxy(moto.endpoint, lambda request: answer(status, headers, body)) as store:
        config = mounted_config(bucket, write=tmp_path, Timeout="200ms")
        config["GenericS3"][0]["Endpoint"] = store.endpoint
        with running_ferry(config | {"Transfer": {"Attempts": 2}}, tmp_path / "w") as ferry:
            assert ferry.stage({"path": "/in/f", "url": bucket.url("f")}).failures
            ferry.make({"/out/f": b"1"})
            proof = ferry.publish({"path": "/out/f", "url": bucket.url("results/f")}).proof
            assert not ferry.client.verify(proof).complete

    assert store.seen("GET")
    assert store.seen("HEAD")
    assert decoy.requests == []


def test_an_http_url_never_gets_the_buckets_credentials(moto, decoy, tmp_path):
    with running_ferry({"GenericS3": [moto.entry(Endpoint=decoy.endpoint)]}, tmp_path) as ferry:
        ferry.stage({"path": "/in/f", "url": f"{decoy.endpoint}/lab/f"})

    assert [request.headers["Authorization"] for request in decoy.requests] == [None]


@pytest.mark.parametrize("is_trusted", [True, False])
def test_over_tls_a_store_must_be_trusted_and_gets_plain_bytes(
    moto, tmp_path, monkeypatch, is_trusted
):
    bucket, authority = moto.new_bucket(), trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    (authority if is_trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca"))
    with (
        fault_proxy(moto.endpoint, tls=tls) as store,
        running_ferry({"GenericS3": [bucket.entry(Endpoint=store.endpoint)]}, tmp_path) as ferry,
    ):
        ferry.make({"/out/f": b"123456789"})
        publication = ferry.publish({"path": "/out/f", "url": bucket.url("f")})

    if is_trusted:
        (put,) = store.requests
        assert (put.headers["Content-Length"], put.headers["Content-Encoding"]) == ("9", None)
        assert bucket.contents() == {"f": b"123456789"}
    else:
        assert (reasons(publication), store.requests) == (["REJECTED"], [])
