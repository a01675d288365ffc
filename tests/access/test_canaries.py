"""Secrets are planted wherever they can be given, and looked for in all that comes out."""

import base64
from pathlib import Path

import pytest

from tesferry import InvalidError
from tesferry.config import parse_config
from tests.support.commands import Tesferry, shell
from tests.support.ferry import mounted_config
from tests.support.fleet import running_fleet
from tests.support.ftp import ftp_server
from tests.support.processes import installed
from tests.support.proxy import answer, fault_proxy, reset

CANARY = "CANARY"
LOGINS = [f"user:{CANARY}-password", f"netrc:{CANARY}-netrc"]
SPELLINGS = [CANARY, *(base64.b64encode(login.encode()).decode().rstrip("=") for login in LOGINS)]


def echo(status):
    """A server that repeats the whole request in its answer."""

    def fault(request):
        text = f"{request.target} {' '.join(request.headers.values())}".replace("&", "&amp;")
        body = f"<Error><Code>{text}</Code><Message>{text}</Message></Error>"
        return answer(status, {"X-Request": text}, body.encode())

    return fault


def web_rule(request):
    name = request.path.rpartition("/")[2]
    if name == "moved":
        return answer(307, {"Location": f"/500?next={CANARY}-redirect"})
    if name == "reset":
        return reset()
    return echo(int(name) if name.isdecimal() else 403)(request)


@pytest.fixture
def servers(moto, tmp_path):
    """HTTP or S3, where a name says how to answer, and FTP, which echoes a wrong password."""

    def ftp_rule(session, command, argument):
        return f"530 {argument} is wrong." if command == "PASS" and "wrong" in argument else None

    users = dict(login.split(":") for login in LOGINS)
    (tmp_path / "ftp").mkdir()
    (tmp_path / "ftp/200").write_text("1")
    with (
        fault_proxy(moto.endpoint, web_rule) as web,
        ftp_server(tmp_path / "ftp", users=users, rule=ftp_rule) as ftp,
    ):
        yield web, ftp


def secret_urls(web, ftp, bucket, names):
    for name in names:
        yield f"{web.endpoint}/{name}?signature={CANARY}-query"
        yield f"{web.endpoint.replace('//', f'//{LOGINS[0]}@')}/{name}#{CANARY}-fragment"
        yield bucket.url(name)
        yield f"{ftp.endpoint}/{name}"
    yield ftp.endpoint.replace("//", f"//{LOGINS[0]}@") + "/own"
    yield ftp.endpoint.replace("//", f"//user:wrong-{CANARY}@") + "/other"


def test_no_secret_reaches_a_log_an_error_a_report_or_a_metric(moto, servers, tmp_path):
    (web, ftp), bucket, tesferry = servers, moto.new_bucket(), Tesferry(tmp_path)
    Path.home().joinpath(".netrc").write_text(
        f"machine 127.0.0.1 login netrc password {CANARY}-netrc"
    )
    (tmp_path / "token").write_text(f"{CANARY}-token")
    (tmp_path / "mount").mkdir()
    config = mounted_config(bucket, write=tmp_path / "mount", Timeout="500ms")
    config["GenericS3"][0] |= {
        "Endpoint": web.endpoint,
        "Key": f"{CANARY}-key",
        "Secret": f"{CANARY}-secret",
    }
    tesferry.config |= config | {"Transfer": {"Attempts": 2}}
    urls = list(secret_urls(web, ftp, bucket, ["200", "403", "500", "moved", "reset"]))
    unplannable = [
        f"{start}{LOGINS[0]}@127.0.0.1:x/f?{CANARY}" for start in ("http://", "sftp://", "")
    ]
    unplannable += [f"{scheme}://{LOGINS[0]}@lab/f" for scheme in ("s3", "gs", "az")]
    executors = [shell("echo 1 > o/f", env={"TOKEN": CANARY})]
    tasks = [
        {"inputs": [{"path": f"/in/{n}", "url": url} for n, url in enumerate(urls)]},
        {"outputs": [{"path": "/o/f", "url": url} for url in (*urls, bucket.url("results/403"))]},
        {"inputs": [{"path": url, "url": url} for url in unplannable]},
    ]
    token = ("--token-file", tmp_path / "token")
    said, codes = [], []

    def say(command, *flags, **task):
        arguments = tesferry.arguments(command, flags, {"executors": executors} | task)
        done = installed("tesferry", "--debug", *arguments)
        said.extend([done.stdout, done.stderr])
        codes.append(done.returncode)

    with running_fleet(tesferry.config, *token) as fleet:
        for task in tasks:
            say("run", "--runtime=process", *token, *fleet.flags(), **task)
        for served in fleet.values():
            said.extend([served.log.read_text(), served.exposition()])
    say("plan", **tasks[0])

    assert codes == [1, 1, 2, 0]
    lines = "\n".join(said).splitlines()
    assert [line for line in lines if any(secret in line for secret in SPELLINGS)] == []
    for shown in ("/500?REDACTED", "http://REDACTED@", "ftp://REDACTED@", "trying again"):
        assert any(shown in line for line in lines), shown
    # The secrets were in use, so their absence above means something.
    sent = " ".join(f"{request.target} {request.headers}" for request in web.requests)
    for secret in (f"{CANARY}-key", f"{CANARY}-query", f"{CANARY}-redirect", *SPELLINGS):
        assert secret in sent
    assert {f"{CANARY}-netrc", f"{CANARY}-password", f"wrong-{CANARY}"} <= set(ftp.seen("PASS"))


@pytest.mark.parametrize(
    "config",
    [
        f"GenericS3: [{{Key: a, Secret: '{CANARY}}}]",
        f"GenericS3: [{{Key: a, Secret: [{CANARY}]}}]",
        f"GenericS3: [{{Key: a, Secrets: {CANARY}}}]",
        f"GenericS3: [{{Key: a, Secret: *{CANARY}}}]",
        f"GenericS3: [{{Key: a, Secret: !{CANARY} }}]",
        f"GenericS3: [{{Endpoint: 'http://user:{CANARY}@127.0.0.1'}}]",
        f"GenericS3: {CANARY}",
    ],
)
def test_a_mistake_in_a_config_does_not_repeat_its_secret(config):
    with pytest.raises(InvalidError) as refusal:
        parse_config(config.encode())
    assert CANARY not in str(refusal.value)
