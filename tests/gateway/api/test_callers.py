"""Keys, ownership, redaction, the audit log, and web pages."""

import base64
import json
from datetime import timedelta

from tests.support.commands import shell
from tests.support.processes import wait_until
from tests.support.tes import Tes

TASK = {"executors": [shell("true")]}


def basic(text):
    return {"Authorization": f"Basic {base64.b64encode(text.encode()).decode()}"}


def test_every_route_with_data_needs_a_key(served):
    stranger = Tes(served.url, prefix="")
    for method, path in [
        ("GET", "/tasks"),
        ("POST", "/v1/tasks"),
        ("GET", "/ga4gh/tes/v1/tasks/a"),
        ("POST", "/tasks/a:cancel"),
        ("GET", "/service-info"),
        ("GET", "/tasks/service-info"),
        ("GET", "/metrics"),
    ]:
        response = stranger.send(method, path)
        assert response.status == 401, path
        assert "tesferry keys create" in response.json()["message"]
        assert response.headers["WWW-Authenticate"].startswith("Bearer ")
    assert [stranger.send("GET", path).status for path in ("/healthz", "/readyz")] == [200, 200]
    metrics = served.caller("prometheus").using(prefix="").send("GET", "/metrics").data.decode()
    assert 'tesferry_gateway_requests_total{operation="list_tasks",status="401"}' in metrics


def test_a_key_is_a_bearer_token_or_a_basic_password_and_nothing_else_is(tes):
    key, stranger = tes.key, tes.using(key="")
    for headers in ({"Authorization": f"bearer  {key}"}, basic(f"any:{key}"), basic(f":{key}")):
        assert stranger.send("GET", "/tasks", headers=headers).status == 200
    for headers in (
        {"Authorization": f"Bearer {key[:-1]}"},
        {"Authorization": f"Token {key}"},
        {"Authorization": "Bearer"},
        {"Authorization": "Bearer tfk_\xff"},
        {"Authorization": "Bearer a.b.c"},
        {"Authorization": "Basic \xff"},
        basic(f"{key}:"),
    ):
        response = stranger.send("GET", "/tasks", headers=headers)
        assert (response.status, key[-20:-1] in response.data.decode()) == (401, False)
    # Nextflow's apiKey goes in the query by default, where proxies would log it.
    assert stranger.send("GET", f"/tasks?api_key={key}").status == 401


def test_a_key_ends_when_it_is_revoked_or_expires(serve, database_url):
    served = serve(gateway={"Database": database_url})
    old, secret = served.keys.create("ada")
    before, after = Tes(served.url, secret), served.caller("ada")
    task_id = before.create(**TASK)
    served.keys.revoke(old.id)
    assert "revoked" in before.send("GET", "/tasks").json()["message"]
    assert after.get(task_id)["id"] == task_id

    assert served.caller("bob", lifetime=timedelta(hours=1)).list() == {"tasks": []}
    brief = served.caller("bob", lifetime=timedelta(milliseconds=100))
    wait_until(lambda: brief.send("GET", "/tasks").status == 401)
    assert "expired" in brief.send("GET", "/tasks").json()["message"]


def test_anothers_task_looks_like_none_except_to_an_admin(full):
    ada, bob, admin = full.caller("ada"), full.caller("bob"), full.caller("root", admin=True)
    task_id = ada.create(name="hers", tags={"a": "b"}, **TASK)
    for method, path in [("GET", "{}"), ("GET", "{}?view=FULL"), ("POST", "{}:cancel")]:
        hers, none = (bob.send(method, f"/tasks/{path.format(each)}") for each in (task_id, "x"))
        assert (hers.status, hers.data.replace(task_id.encode(), b"x")) == (404, none.data)
    assert bob.list() == bob.list(tag_key="a", view="FULL") == {"tasks": []}
    assert admin.list(name_prefix="hers") == {"tasks": [{"id": task_id, "state": "QUEUED"}]}
    admin.cancel(task_id)
    assert ada.state(task_id) == "CANCELED"

    audit = [line for line in full.log if line.get("task_id") == task_id and "caller" in line]
    assert [(line["event"], line["caller"], line["address"]) for line in audit] == [
        ("task created", "key:ada", "127.0.0.1"),
        ("task cancel requested", "key:root", "127.0.0.1"),
    ]
    assert audit[0]["key_id"] == ada.key.split("_")[1]


def test_a_refused_task_is_logged_by_its_fields_alone(full):
    task = TASK | {"inputs": [{"path": "SECRET", "content": "x"}]}
    assert full.caller("ada").send("POST", "/tasks", json=task).status == 400

    (line,) = [line for line in full.log if line["event"] == "task refused"]
    assert (line["caller"], line["fields"]) == ("key:ada", ["inputs[0].path"])
    assert "SECRET" not in str(line)


def test_a_filter_tells_nothing_of_a_secret_in_a_name(full):
    ada, admin = full.caller("ada"), full.caller("root", admin=True)
    ada.create(name="get https://example.org/a?signature=SECRET", **TASK)
    right, wrong = (
        admin.list(name_prefix=f"get https://example.org/a?signature={guess}") for guess in "SX"
    )
    assert right == wrong
    assert len(right["tasks"]) == 1


def test_only_the_owner_sees_env_content_and_the_secrets_in_urls(full):
    ada, admin = full.caller("ada"), full.caller("root", admin=True)
    signed = "https://127.0.0.1:1/a?signature=SECRET"
    sent = {
        "description": f"reads {signed}",
        "tags": {"source": signed},
        "inputs": [
            {"path": "/in/a", "url": signed, "name": signed},
            {"path": "/in/b", "content": "SECRET"},
        ],
        "outputs": [{"path": "/out/a", "url": "ftp://ada:it's SECRET@127.0.0.1:1/a"}],
        "executors": [shell(f"curl '{signed}' -o a", env={"TOKEN": "SECRET"})],
    }
    task_id = ada.create(**sent)
    assert sent.items() <= ada.get(task_id).items()
    for view in ("BASIC", "FULL"):
        assert "SECRET" not in json.dumps([admin.get(task_id, view), admin.list(view=view)])
    shown = admin.get(task_id)
    assert shown["outputs"][0]["url"] == "ftp://REDACTED@127.0.0.1:1/a"
    assert shown["executors"] == [shell("curl 'https://127.0.0.1:1/a?REDACTED' -o a")]
    assert "SECRET" not in str(full.log)
    assert ada.key not in str(full.log)


def test_urls_of_every_scheme_are_redacted_within_text(full):
    shown = {
        "s3://key:SECRET@lab/a?b": "s3://REDACTED@lab/a?b",
        "gs://key:SECRET@lab/a#1": "gs://REDACTED@lab/a#1",
        "az://lab/data/a?sv=1&sig=SECRET": "az://lab/data/a?REDACTED",
        "HTTPS://lab.test/a?sv=1&sig=SECRET": "HTTPS://lab.test/a?REDACTED",
        "drs://ada:SECRET@lab.test/a?token=SECRET": "drs://REDACTED@lab.test/a?REDACTED",
        "drs://dg.4503:a": "drs://dg.4503:a",
        "--db=postgresql://ada:SECRET@lab.test/a": "--db=postgresql://REDACTED@lab.test/a",
        "gs://lab/a,http://lab.test/?b=ftp://c&SECRET": "gs://lab/a,http://lab.test/?REDACTED",
    }
    task_id = full.caller("ada").create(description=" ".join(shown), **TASK)
    description = full.caller("root", admin=True).get(task_id)["description"]
    assert description.split() == list(shown.values())


def test_a_web_page_cannot_submit_or_cancel(serve):
    tes = Tes(serve(no_auth=True).url)
    port = tes.url.rpartition(":")[2]
    rebound = {"Host": f"example.org:{port}", "Origin": f"http://example.org:{port}"}
    for headers, status, words in [
        ({"Origin": "https://example.org"}, 403, "another site"),
        ({"Origin": "null"}, 403, "another site"),
        ({"Origin": "http://127.0.0.1:1"}, 403, "another site"),
        ({"Sec-Fetch-Site": "same-site"}, 403, "another site"),
        (rebound | {"Sec-Fetch-Site": "same-origin"}, 400, "not trusted"),
        ({"Host": "localhost.example.org"}, 400, "not trusted"),
        ({"Host": "["}, 400, "not trusted"),
    ]:
        for path in ("/tasks", "/tasks/a:cancel"):
            response = tes.send("POST", path, json=TASK, headers=headers)
            assert (response.status, words in response.json()["message"]) == (status, True), headers
    form = {"Content-Type": "text/plain"}
    assert tes.send("POST", "/tasks", body=json.dumps(TASK), headers=form).status == 415
    preflight = tes.send("OPTIONS", "/tasks", headers={"Origin": "https://example.org"})
    assert "Access-Control-Allow-Origin" not in preflight.headers

    for headers in ({"Origin": tes.url}, {"Host": "LOCALHOST:1"}, {"Host": "[::1]:1"}):
        assert tes.using(headers=headers).list() == {"tasks": []}


def test_behind_a_proxy_any_name_will_do_but_no_other_site(serve):
    tes = serve(behind_proxy=True).caller("ada").using(headers={"Host": "tes.example.org"})
    assert tes.list() == {"tasks": []}
    assert tes.send("GET", "/tasks", headers={"Origin": "https://example.org"}).status == 403
