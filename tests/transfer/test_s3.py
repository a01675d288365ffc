"""The S3 API path: listings, headers, encryption, addresses and credentials."""

import hashlib
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.ferry import mounted_config, reasons
from tests.support.proxy import answer, edit, fault_proxy, first, reset, s3_error, truncate
from tests.support.s3 import KEY, SECRET

MIB = 1 << 20
LARGE = random.Random(1).randbytes(11 * MIB)


def listing(*keys, truncated="false"):
    contents = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
    document = f"<ListBucketResult><IsTruncated>{truncated}</IsTruncated>{contents}"
    return answer(200, body=f"{document}</ListBucketResult>".encode())


def on_listing(fault):
    return lambda request: fault if "list-type" in request.query else None


@pytest.fixture
def ferry(start, bucket, proxy):
    entry = bucket.entry(Endpoint=proxy.endpoint)
    return start({"GenericS3": [entry], "Transfer": {"PartSizeMiB": 5, "Attempts": 3}})


def directory(bucket, key="d/"):
    return {"url": bucket.url(key), "path": "/in", "type": "DIRECTORY"}


def test_a_listing_is_read_to_its_last_page(start, bucket):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: bucket.put(f"d/{number:04}", b""), range(1001)))
    ferry = start({"GenericS3": [bucket.entry()]})

    ferry.stage(directory(bucket)).check()

    assert sorted(ferry.files()) == [f"in/{number:04}" for number in range(1001)]


def test_a_truncated_listing_without_a_token_never_succeeds(ferry, bucket, proxy):
    bucket.put("d/a", b"1")
    proxy.rule = on_listing(listing("d/a", truncated="true"))

    assert reasons(ferry.stage(directory(bucket))) == ["REJECTED"]


def test_folder_markers_of_any_size_become_directories(start, lab):
    for key, body in {"d/": b"", "d/sub/": b"x", "d/sub/a": b"a", "d/empty/": b""}.items():
        lab.put(key, body)
    ferry = start({"GenericS3": [lab.entry()]})

    ferry.stage(directory(lab), {"url": lab.url("d/"), "path": "/untyped"}).check()

    assert ferry.files() == {"in/sub/a": b"a", "untyped/sub/a": b"a"}
    assert (ferry.workspace / "in/empty").is_dir()


def test_a_prefix_with_no_key_is_a_missing_input(ferry, bucket):
    assert reasons(ferry.stage(directory(bucket))) == ["NOT_FOUND"]


def test_a_listing_that_is_encoded_without_saying_so_fails(ferry, bucket, proxy):
    bucket.put("d/a b", b"1")
    undeclared = edit(body=lambda xml: re.sub(rb"<EncodingType>url</EncodingType>", b"", xml))
    proxy.rule = on_listing(undeclared)

    assert (reasons(ferry.stage(directory(bucket))), ferry.files()) == (["NOT_FOUND"], {})


@pytest.mark.parametrize("key", ["d/../../x", "d/../x", "d//x", "d/./x", "elsewhere/x"])
def test_a_listed_name_cannot_leave_the_destination(ferry, bucket, proxy, key):
    proxy.rule = lambda request: (
        listing(key) if "list-type" in request.query else answer(200, {"ETag": "1"})
    )

    staging = ferry.stage(directory(bucket))

    assert (len(staging.failures), ferry.files()) == (1, {})
    assert not (ferry.workspace.parent / "x").exists()


def test_one_denied_file_fails_its_directory_and_the_others_arrive(ferry, bucket, proxy):
    for name in "abc":
        bucket.put(f"d/{name}", b"1")
    proxy.rule = lambda request: (
        s3_error(403, "AccessDenied") if request.path[-2:] == "/b" else None
    )

    staging = ferry.stage(directory(bucket))
    ferry.make({"/in/b": b"1"})
    publication = ferry.publish(directory(bucket, "o"))
    verification = ferry.client.verify(publication.proof)

    assert reasons(staging) == reasons(publication) == ["ACCESS_DENIED"]
    assert bucket.url("d/b") in staging.failures[0].message
    assert [output.path for output in verification.outputs] == ["/in/a", "/in/c"]
    assert not verification.complete


@pytest.mark.parametrize(
    "fault", [reset(), reset(after=3), truncate(3), s3_error(503, "SlowDown"), answer(500)]
)
def test_a_passing_fault_is_outlasted(ferry, bucket, proxy, fault):
    url = bucket.put("f", b"0123456789")
    proxy.rule = first(2, fault)

    ferry.stage({"url": url, "path": "/in/f"}).check()

    assert ferry.files() == {"in/f": b"0123456789"}


def test_a_broken_download_resumes_onto_the_same_version(ferry, bucket, proxy):
    url = bucket.put("f", b"0123456789")
    proxy.rule = lambda request: truncate(2)

    ferry.stage({"url": url, "path": "/in/f"}).check()

    resumed = proxy.seen("GET")[1:]
    assert ferry.files() == {"in/f": b"0123456789"}
    assert [request.headers["Range"] for request in resumed] == [
        f"bytes={n}-9" for n in (2, 4, 6, 8)
    ]
    assert all(request.headers["If-Match"] for request in resumed)


def test_a_download_that_never_gets_further_leaves_no_file(ferry, bucket, proxy):
    url = bucket.put("f", b"0123456789")
    proxy.rule = lambda request: truncate(0 if "Range" in request.headers else 4)

    staging = ferry.stage({"url": url, "path": "/in/f"})

    assert (reasons(staging), ferry.files()) == (["UNAVAILABLE"], {})
    assert staging.failures[0].retryable


def test_an_object_replaced_between_ranges_is_never_mixed(ferry, bucket, proxy):
    url, replacement = bucket.put("f", LARGE), LARGE[::-1][:-7]

    def replace(request):
        if "Range" in request.headers:
            bucket.put("f", replacement)
            proxy.rule = lambda request: None

    proxy.rule = replace

    ferry.stage({"url": url, "path": "/in/f"}).check()

    assert ferry.files() == {"in/f": replacement}


def test_a_failed_part_is_sent_again_alone(ferry, bucket, proxy):
    ferry.make({"/out/f": LARGE})
    proxy.rule = first(1, answer(500), "PUT")

    ferry.publish({"path": "/out/f", "url": bucket.url("f")}).check()

    assert bucket.get("f") == LARGE
    assert len(proxy.seen("PUT")) == 3 + 1


def test_an_error_inside_a_200_fails_the_upload_and_aborts_it(ferry, bucket, proxy):
    ferry.make({"/out/f": LARGE})
    proxy.rule = lambda request: (
        s3_error(200, "InternalError")
        if request.method == "POST" and "uploadId" in request.query
        else None
    )

    publication = ferry.publish({"path": "/out/f", "url": bucket.url("f")})

    assert (reasons(publication), bucket.keys()) == (["UNAVAILABLE"], [])
    assert "Uploads" not in bucket.server.client.list_multipart_uploads(Bucket=bucket.name)


@pytest.mark.parametrize("headers", [{}, {"ETag": '"65a1b2c3-23"'}, {"ETag": f'W/"{"0" * 32}"'}])
def test_a_web_page_in_s3s_place_is_no_success(ferry, bucket, proxy, headers):
    ferry.make({"/out/small": b"123", "/out/large": LARGE})
    proxy.rule = lambda request: answer(200, headers, b"<html><body>Welcome</body></html>")

    publication = ferry.publish({"path": "/out", "url": bucket.url("r"), "type": "DIRECTORY"})
    staging = ferry.stage(directory(bucket), {"url": bucket.url("f"), "path": "/f"})

    assert reasons(publication) == reasons(staging) == ["REJECTED"] * 2


@pytest.mark.parametrize("is_md5", [True, False])
def test_an_html_object_is_staged_from_a_store_with_either_sign_of_s3(ferry, bucket, proxy, is_md5):
    page = b"<html><body>Report</body></html>"
    md5, opaque = {"ETag": f'"{hashlib.md5(page).hexdigest()}"'}, {"ETag": '"1"', "x-amz-id-2": "2"}
    proxy.rule = lambda request: answer(200, md5 if is_md5 else opaque, page)

    ferry.stage({"url": bucket.url("report.html"), "path": "/f"}).check()

    assert ferry.files() == {"f": page}


def test_uploads_are_plain_bytes_with_a_length_and_no_optional_checksum(ferry, bucket, proxy):
    ferry.make({"/out/small": b"123456789", "/out/empty": b"", "/out/large": LARGE})

    ferry.publish({"path": "/out", "url": bucket.url("r"), "type": "DIRECTORY"}).check()

    assert bucket.contents() == {"r/small": b"123456789", "r/empty": b"", "r/large": LARGE}
    for request in proxy.seen("PUT") + proxy.seen("POST"):
        assert "Content-Length" in request.headers
        assert not re.search("checksum|trailer|chunked", str(request.headers), re.IGNORECASE)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.html", "text/html"), ("a.txt.gz", "application/gzip"), ("a", "application/octet-stream")],
)
def test_the_content_type_is_guessed_from_the_name(ferry, bucket, name, kind):
    ferry.make({"/out/f": b"1"})

    ferry.publish({"path": "/out/f", "url": bucket.url(name)}).check()

    assert bucket.server.client.head_object(Bucket=bucket.name, Key=name)["ContentType"] == kind


def test_each_bucket_has_its_own_entry_and_encryption(start, moto):
    sealed, plain = moto.new_bucket(), moto.new_bucket()
    with fault_proxy(moto.endpoint) as proxy:
        entries = [
            sealed.entry(Disabled=True, Endpoint="http://127.0.0.1:1"),
            moto.entry(),
            sealed.entry(KmsKeyID="key-7", Endpoint=proxy.endpoint),
        ]
        ferry = start({"GenericS3": entries, "Transfer": {"PartSizeMiB": 5}})
        ferry.make({"/out/small": b"1", "/out/large": LARGE})

        ferry.publish(
            *({"path": "/out", "url": each.url(), "type": "DIRECTORY"} for each in (sealed, plain))
        ).check()

    assert all(request.path.startswith(f"/{sealed.name}/") for request in proxy.seen("PUT"))
    for key in ("small", "large"):
        assert moto.client.head_object(Bucket=sealed.name, Key=key)["SSEKMSKeyId"] == "key-7"
        assert "SSEKMSKeyId" not in moto.client.head_object(Bucket=plain.name, Key=key)


@pytest.fixture
def aws_files(tmp_path, monkeypatch, proxy):
    """boto3's own files, as TESK mounts them. Returns a function that rewrites the key."""
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = {proxy.endpoint}\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return lambda key: (tmp_path / "credentials").write_text(
        f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n"
    )


def test_credentials_are_read_when_the_transfer_happens(start, bucket, proxy, aws_files):
    aws_files("old-key")
    ferry = start({})
    proxy.rule = lambda request: answer(200, {"ETag": "1"}, b"1")
    ferry.stage({"url": bucket.url("f"), "path": "/job/f"}).check()
    proxy.rule = lambda request: None
    aws_files(KEY)

    ferry.publish({"path": "/job/f", "url": bucket.url("f")}).check()

    used = [re.search("Credential=(.*?)/", r.headers["Authorization"])[1] for r in proxy.requests]
    assert (used, bucket.get("f")) == (["old-key", KEY], b"1")


def test_credentials_that_rotate_during_a_call_are_picked_up(start, bucket, proxy, aws_files):
    def refuse_old(request):
        if "old-key" in request.headers["Authorization"]:
            aws_files(KEY)
            return s3_error(403, "InvalidAccessKeyId")
        return None

    aws_files("old-key")
    proxy.rule = refuse_old
    ferry = start({})

    ferry.stage({"url": bucket.put("f", b"1"), "path": "/f"}).check()

    assert ferry.files() == {"f": b"1"}


def test_a_credentials_file_may_be_empty_for_a_moment(start, bucket, proxy, aws_files, tmp_path):
    refill = threading.Timer(0.3, aws_files, [KEY])

    def refuse_old(request):
        if "old-key" in request.headers["Authorization"]:
            (tmp_path / "credentials").write_text("")
            refill.start()
            return s3_error(400, "ExpiredToken")
        return None

    aws_files("old-key")
    proxy.rule = refuse_old

    start({}).stage({"url": bucket.put("f", b"1"), "path": "/f"}).check()


def test_keys_in_variables_may_end_with_a_newline(start, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{KEY}\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}\n")
    ferry = start({"GenericS3": [bucket.entry(Key=None, Secret=None)]})

    ferry.stage({"url": bucket.put("f", b"1"), "path": "/f"}).check()


def test_the_keys_file_may_rotate_under_running_services(start, lab, mount, tmp_path, monkeypatch):
    def rotate(key):
        entry = lab.entry(Endpoint=proxy.endpoint, Key=key)
        (tmp_path / "new").write_text(json.dumps({"GenericS3": [entry]}))
        (tmp_path / "new").rename(tmp_path / "keys")

    def refuse_old(request):
        if request.method == "GET" or "old-key" not in request.headers["Authorization"]:
            return None
        rotate(KEY)
        return s3_error(403, "InvalidAccessKeyId")

    monkeypatch.setenv("TESFERRY_KEYS_FILE", str(tmp_path / "keys"))
    with fault_proxy(lab.server.endpoint, refuse_old) as proxy:
        config = mounted_config(lab, write=mount, Timeout="60s")
        config["GenericS3"][0] |= {"Endpoint": proxy.endpoint, "Key": None, "Secret": None}
        rotate("old-key")
        ferry = start(config)
        ferry.stage({"url": lab.put("results/f", b"1"), "path": "/job/f"}).check()

        outputs = ({"path": "/job/f", "url": lab.url(key)} for key in ("api", "results/f"))
        proof = ferry.publish(*outputs).check().proof
        rotate("old-key")

        assert ferry.client.verify(proof).complete
    assert lab.get("api") == b"1"


def test_no_credentials_is_an_error_with_the_remedy(start, bucket, aws_files):
    (failure,) = start({}).stage({"url": bucket.url("f"), "path": "/f"}).failures

    assert "Set Key and Secret" in failure.message


def test_a_bucket_in_another_region_is_followed_there(start, lab):
    def redirect(request):
        if "/eu-north-1/" not in request.headers["Authorization"]:
            return s3_error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-north-1"})
        return None

    with fault_proxy(lab.server.endpoint, redirect) as proxy:
        ferry = start({"GenericS3": [lab.entry(Endpoint=proxy.endpoint)]})
        ferry.stage({"url": lab.put("f", b"1"), "path": "/f"}).check()

    assert ferry.files() == {"f": b"1"}


@pytest.mark.parametrize("prefix", ["http://ada@lab.org:a b@", "ada%40lab.org:a%20b@"])
def test_the_proxy_variables_are_honoured(start, bucket, proxy, monkeypatch, prefix):
    monkeypatch.setenv("HTTP_PROXY", proxy.endpoint.replace("http://", prefix))
    proxy.rule = lambda request: answer(200, {"ETag": "1"}, b"via the proxy")
    ferry = start({"GenericS3": [bucket.entry()]})

    ferry.stage({"url": bucket.url("a b"), "path": "/f"}).check()

    (request,) = proxy.requests
    assert ferry.files() == {"f": b"via the proxy"}
    assert request.target == f"{bucket.server.endpoint}/{bucket.name}/a%20b"
    assert request.headers["Proxy-Authorization"] == "Basic YWRhQGxhYi5vcmc6YSBi"


def test_signatures_equal_botocores(start, lab, monkeypatch):
    credentials = Credentials(KEY, SECRET, "session-token")
    for name, value in {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("AWS_SESSION_TOKEN", credentials.token)
    with fault_proxy(lab.server.endpoint) as proxy:
        entry = {"Endpoint": proxy.endpoint, "Region": "eu-west-2", "KmsKeyID": "k"}
        ferry = start({"GenericS3": [entry], "Transfer": {"PartSizeMiB": 5}})
        ferry.make({"/out/Ø +%~*'": b"1", "/out/large": LARGE})
        ferry.publish({"path": "/out", "url": lab.url("a b&c"), "type": "DIRECTORY"}).check()
        ferry.stage(directory(lab, "a b&c")).check()

    assert {request.method for request in proxy.requests} == {"GET", "PUT", "POST"}
    for sent in proxy.requests:
        names, signature = re.search(
            "SignedHeaders=(.*), Signature=(.*)", sent.headers["Authorization"]
        ).groups()
        headers = {name: sent.headers[name] for name in names.split(";")}
        request = AWSRequest(sent.method, proxy.endpoint + sent.target, headers)
        request.context["timestamp"] = sent.headers["x-amz-date"]
        signer = S3SigV4Auth(credentials, "s3", "eu-west-2")
        claim = signer.string_to_sign(request, signer.canonical_request(request))
        assert signer.signature(claim, request) == signature
        assert headers["x-amz-security-token"] == "session-token"
