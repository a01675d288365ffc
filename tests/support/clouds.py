"""Emulators of Google Cloud Storage and Azure Blob Storage on loopback, and buckets on them."""

import base64
import json
import os
import sys
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from subprocess import DEVNULL
from urllib.parse import quote

import urllib3

from tests.support.processes import background, free_port, port_is_open, wait_until

ACCOUNT = "labaccount"
KEY = base64.b64encode(b"CANARY-azure-key").decode()


def _new_name():
    return f"lab-{uuid.uuid4().hex[:12]}"


@dataclass
class GcsServer:
    endpoint: str

    def ask(self, method, path, **options):
        with urllib3.PoolManager() as pool:
            answer = pool.request(method, self.endpoint + path, **options)
        assert answer.status == 200, answer.data
        return answer

    def new_bucket(self):
        self.ask("POST", "/storage/v1/b", json={"name": (name := _new_name())})
        return GcsBucket(self, name)


@dataclass
class GcsBucket:
    server: GcsServer
    name: str

    def config(self, origin=None, **settings):
        """`origin` is a proxy in front of the server. The emulator checks no credentials."""
        entry = {"Bucket": self.name, "Endpoint": origin or self.server.endpoint}
        return {"GCS": [entry | (settings or {"Anonymous": True})]}

    def url(self, name=""):
        return f"gs://{self.name}/{name}"

    def put(self, name, body, metadata=None):
        """Store an object and return its URL."""
        path = f"/upload/storage/v1/b/{self.name}/o?uploadType=resumable"
        started = self.server.ask("POST", path, json={"name": name, "metadata": metadata})
        session = started.headers["Location"].removeprefix(self.server.endpoint)
        self.server.ask("PUT", session, body=body)
        return self.url(name)

    def files(self):
        path = f"/storage/v1/b/{self.name}/o"
        names = [item["name"] for item in json.loads(self.server.ask("GET", path).data)["items"]]
        return {
            name: self.server.ask("GET", f"{path}/{quote(name, safe='')}?alt=media").data
            for name in names
            if not name.endswith("/")
        }


@dataclass
class AzureServer:
    endpoint: str

    @cached_property
    def client(self):
        from azure.storage.blob import BlobServiceClient  # Slow to import.

        login = {"account_name": ACCOUNT, "account_key": KEY}
        return BlobServiceClient(f"{self.endpoint}/{ACCOUNT}", login, use_env_settings=False)

    def new_bucket(self):
        return AzureContainer(self, self.client.create_container(_new_name()))


@dataclass
class AzureContainer:
    server: AzureServer
    client: object

    @property
    def name(self):
        return self.client.container_name

    def config(self, origin=None, **settings):
        """`origin` is a proxy in front of the server."""
        entry = {"Account": ACCOUNT, "Endpoint": f"{origin or self.server.endpoint}/{ACCOUNT}"}
        return {"AzureBlob": [entry | (settings or {"Key": KEY})]}

    def url(self, name=""):
        return f"az://{ACCOUNT}/{self.name}/{name}"

    def sas(self, permission="racwl", hours=1):
        from azure.storage.blob import generate_container_sas

        expiry = datetime.now(UTC) + timedelta(hours=hours)
        return generate_container_sas(ACCOUNT, self.name, KEY, permission=permission, expiry=expiry)

    def sas_url(self, name, **options):
        return f"{self.server.endpoint}/{ACCOUNT}/{self.name}/{quote(name)}?{self.sas(**options)}"

    def put(self, name, body, metadata=None):
        """Store a blob and return its URL."""
        self.client.upload_blob(name, body, metadata=metadata, overwrite=True)
        return self.url(name)

    def files(self):
        return {
            blob.name: self.client.download_blob(blob.name).readall()
            for blob in self.client.list_blobs(include="metadata")
            if "hdi_isfolder" not in (blob.metadata or {})
        }


@contextmanager
def gcs_server():
    port = free_port()
    command = (sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory")
    address = ("--host", "127.0.0.1", "--port", port)
    with background(*command, *address, stdout=DEVNULL, stderr=DEVNULL):
        wait_until(lambda: port_is_open(port))
        yield GcsServer(f"http://127.0.0.1:{port}")


@contextmanager
def azurite_server(directory):
    port = free_port()
    command = ("azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port, "--silent")
    options = ("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck")
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with background(*command, *options, env=environment, cwd=directory, stdout=DEVNULL):
        wait_until(lambda: port_is_open(port))
        server = AzureServer(f"http://127.0.0.1:{port}")
        with server.client:
            yield server
