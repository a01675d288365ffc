"""A private authority's certificates for the services and their callers, kept in Secrets."""

import base64
import subprocess
import tempfile
from pathlib import Path

import structlog

from tesferry import ClusterError
from tesferry.errors import quoted
from tesferry.v1.failure_pb2 import Reason
from tesferry_kube.api import Api, Object
from tesferry_kube.settings import CLIENT_TLS_SECRET

log = structlog.get_logger()

_SERVER_TLS_SECRET = "tesferry-server-tls"
_DAYS = 5 * 365


def provide_certificates(services: Api, tasks: Api) -> None:
    """Create the Secrets that are missing. One that exists, such as the operator's own, stays.

    The server's Secret is written first and also has the client's pair, so that a run that was
    cut short, or a new namespace for tasks, gets certificates of the same authority.
    """
    if not services.get("Secret", _SERVER_TLS_SECRET):
        _create(services, _SERVER_TLS_SECRET, _issue(services.namespace))
    issued = (services.get("Secret", _SERVER_TLS_SECRET) or {}).get("data", {})
    for api in (services, tasks):
        if api.get("Secret", CLIENT_TLS_SECRET):
            continue
        if "client.key" not in issued:
            raise ClusterError(
                Reason.REASON_NOT_FOUND,
                f"{quoted(_SERVER_TLS_SECRET)} is your own, so also create "
                f"{quoted(CLIENT_TLS_SECRET)} in namespace {quoted(api.namespace)}, from its CA.",
            )
        pair = {"tls.crt": issued["client.crt"], "tls.key": issued["client.key"]}
        _create(api, CLIENT_TLS_SECRET, pair | {"ca.crt": issued["ca.crt"]})


def _issue(namespace: str) -> dict[str, str]:
    """Certificates and keys in base64, by file name. The authority's key is thrown away."""
    hosts = [
        f"DNS:{service}{domain}"
        for service in ("planner", "transfer", "verifier")
        for domain in ("", f".{namespace}", f".{namespace}.svc", f".{namespace}.svc.cluster.local")
    ]
    with tempfile.TemporaryDirectory() as directory:

        def make(name: str, *extensions: str) -> None:
            command = ["openssl", "req", "-config", "/dev/null", "-x509", "-noenc"]
            command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
            command += ["-subj", f"/CN=tesferry {name}", "-days", str(_DAYS)]
            command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
            command += [] if name == "ca" else ["-CA", "ca.crt", "-CAkey", "ca.key"]
            command += [word for each in extensions for word in ("-addext", each)]
            subprocess.run(command, cwd=directory, check=True)

        make("ca", "basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign")
        make("tls", "extendedKeyUsage=serverAuth", f"subjectAltName={','.join(hosts)}")
        make("client", "extendedKeyUsage=clientAuth")
        files = [file for file in Path(directory).iterdir() if file.name != "ca.key"]
        return {file.name: base64.b64encode(file.read_bytes()).decode() for file in files}


def _create(api: Api, name: str, data: Object) -> None:
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}
    if api.create(secret | {"type": "kubernetes.io/tls"}):
        log.info("created certificates", namespace=api.namespace, secret=name)
