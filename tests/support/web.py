"""An HTTP or HTTPS server on loopback that keeps its files in a directory.

It is a `fault_proxy` whose rule answers by itself, so it records requests in the same way.
"""

import hashlib
import ssl
from contextlib import contextmanager

import trustme

from tests.support.proxy import answer, fault_proxy


def files_in(directory):
    """A rule for GET, with ETags and ranges, and for PUT, which must state its length as on S3."""

    def rule(request):
        path = directory / request.path.lstrip("/")
        if request.method == "PUT":
            return _store(path) if "Content-Length" in request.headers else answer(501)
        if not path.is_file():
            return answer(404)
        body = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if "Range" not in request.headers or request.headers["If-Range"] != headers["ETag"]:
            return answer(200, headers, body)
        start = int(request.headers["Range"].removeprefix("bytes=").partition("-")[0])
        headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        return answer(206, headers, body[start:])

    return rule


def _store(path):
    def store(exchange):
        body = b"".join(exchange.request_body())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body)
        exchange.reply(201, {"Content-Length": 0}, [])

    return store


@contextmanager
def file_server(directory, tls=None):
    with fault_proxy("", files_in(directory)) as server:
        if tls:

            def accept():
                connection, address = server.socket.accept()
                return tls.wrap_socket(connection, server_side=True), address

            server.get_request = accept
            server.endpoint = server.endpoint.replace("http:", "https:")
        yield server


def trusted_tls(directory, monkeypatch, variable="REQUESTS_CA_BUNDLE"):
    """A server's TLS context for 127.0.0.1, whose new CA the environment variable names."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    monkeypatch.setenv(variable, str(directory / "ca.pem"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context
