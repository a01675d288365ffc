"""A DRS server on loopback, whose objects are the files in a directory of another server."""

import hashlib
import itertools
import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from tests.support.proxy import Proxy, answer, fault_proxy
from tests.support.web import file_server

HOST = "drs.invalid"
_OBJECTS = "/ga4gh/drs/v1/objects/"


def json_answer(document, status=200):
    return answer(status, {"Content-Type": "application/json"}, json.dumps(document).encode())


@dataclass
class Drs:
    """`changes` replace fields of every object. Each signed URL has the next number."""

    directory: Path
    files: Proxy
    api: Proxy = None
    changes: dict = field(default_factory=dict)
    signatures: itertools.count = field(default_factory=lambda: itertools.count(1))

    def config(self, **settings):
        return {"DRS": [{"Host": HOST, "Endpoint": self.api.endpoint} | settings]}

    def url(self, name):
        return f"drs://{HOST}/{quote(name, safe='')}"

    def rule(self, request):
        if request.target == "/ga4gh/drs/v1/service-info":
            return json_answer({"type": {"group": "org.ga4gh", "artifact": "drs"}})
        name, *access = map(unquote, request.target.removeprefix(_OBJECTS).split("/"))
        if not (path := self.directory / name).is_file() or access not in ([], ["access", "a/1"]):
            return json_answer({"msg": "no such object", "status_code": 404}, 404)
        if access:
            url = f"{self.files.endpoint}/{quote(name)}?signature={next(self.signatures)}"
            return json_answer({"url": url, "headers": ["X-Ticket: 7"]})
        body = path.read_bytes()
        described = {
            "id": name,
            "size": len(body),
            "checksums": [{"type": "sha-256", "checksum": hashlib.sha256(body).hexdigest()}],
            "access_methods": [{"type": "s3", "access_id": "a/1"}],
        }
        return json_answer(described | self.changes)


@contextmanager
def drs_server(directory):
    with file_server(directory) as files:
        server = Drs(directory, files)
        with fault_proxy("", server.rule) as server.api:
            yield server
