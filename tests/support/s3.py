"""S3 servers on loopback, and buckets on them."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from subprocess import DEVNULL

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

from tests.support.processes import background, free_port, free_ports, port_is_open, wait_until

KEY = "test-access-key"
SECRET = "test-secret-key"
REGION = "us-east-1"


@dataclass
class S3Server:
    endpoint: str
    key: str = KEY
    secret: str = SECRET

    @cached_property
    def client(self):
        return boto3.Session(self.key, self.secret, region_name=REGION).client(
            "s3",
            endpoint_url=self.endpoint,
            config=Config(request_checksum_calculation="when_required", proxies={}),
        )

    def is_ready(self):
        with suppress(ClientError):
            return self.client.list_buckets()

    def new_bucket(self, name=None):
        name = name or f"lab-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return Bucket(self, name)

    def entry(self, **settings):
        """A GenericS3 entry, as a config file spells it."""
        return {
            "Endpoint": self.endpoint,
            "Key": self.key,
            "Secret": self.secret,
            "Region": REGION,
        } | settings


@dataclass
class Bucket:
    server: S3Server
    name: str

    def entry(self, **settings):
        return self.server.entry(Bucket=self.name, **settings)

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def put(self, key, body, **options):
        """Store an object and return its URL."""
        self.server.client.put_object(Bucket=self.name, Key=key, Body=body, **options)
        return self.url(key)

    def get(self, key):
        return self.server.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self):
        pages = self.server.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def contents(self):
        return {key: self.get(key) for key in self.keys()}


@contextmanager
def moto_server():
    port = free_port()
    command = (sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port)
    with background(*command, stdout=DEVNULL, stderr=DEVNULL):
        wait_until(lambda: port_is_open(port))
        yield S3Server(f"http://127.0.0.1:{port}")


@contextmanager
def minio_server(directory):
    port = free_port()
    environment = os.environ | {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = ("minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", directory)
    with background(*command, env=environment, stdout=DEVNULL):
        wait_until(lambda: port_is_open(port))
        server = S3Server(f"http://127.0.0.1:{port}")
        wait_until(server.is_ready)
        yield server


@contextmanager
def seaweedfs_server(directory):
    login = {"accessKey": KEY, "secretKey": SECRET}
    identity = {"name": "test", "credentials": [login], "actions": ["Admin", "Read", "Write"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = "master", "volume", "filer", "s3"
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = ports | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": directory,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 1000,  # Each bucket takes volumes of its own.
        "filer.localSocket": directory / "filer",
        "s3": "true",
        "s3.config": directory / "s3.json",
        "s3.localSocket": directory / "s3",
        "s3.port.iceberg": 0,
    }
    command = ("weed", "server", *(f"-{name}={value}" for name, value in flags.items()))
    with background(*command, cwd=directory, stdout=DEVNULL, stderr=DEVNULL):
        wait_until(lambda: port_is_open(ports["s3.port"]))
        server = S3Server(f"http://127.0.0.1:{ports['s3.port']}")
        wait_until(server.is_ready)
        yield server


@contextmanager
def garage_server(directory):
    port, rpc_port = free_ports(2)
    (directory / "garage.toml").write_text(f"""
        metadata_dir = "{directory}/meta"
        data_dir = "{directory}/data"
        replication_factor = 1
        rpc_bind_addr = "127.0.0.1:{rpc_port}"
        rpc_public_addr = "127.0.0.1:{rpc_port}"
        rpc_secret = "{"1" * 64}"
        [s3_api]
        s3_region = "{REGION}"
        api_bind_addr = "127.0.0.1:{port}"
    """)
    program = ("garage", "--config", directory / "garage.toml")

    def garage(*arguments):
        return subprocess.run([*program, *arguments], capture_output=True, check=True).stdout

    with background(*program, "server", stdout=DEVNULL, stderr=DEVNULL):
        wait_until(lambda: port_is_open(port) and port_is_open(rpc_port))
        server = S3Server(f"http://127.0.0.1:{port}", "GK" + "1" * 24, "2" * 64)  # Its only form.
        node = garage("node", "id", "--quiet").partition(b"@")[0]
        garage("layout", "assign", "--zone", "test", "--capacity", "1G", node)
        garage("layout", "apply", "--version", "1")
        garage("key", "import", "--yes", server.key, server.secret)
        garage("key", "allow", "--create-bucket", server.key)
        wait_until(server.is_ready)
        yield server
