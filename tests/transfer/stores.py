"""Every store, each on a real server, with a way to see its files that bypasses tesferry."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

import pytest

from tests.support.drs import drs_server
from tests.support.ferry import mounted_config, read_tree, write_tree
from tests.support.ftp import ftp_server
from tests.support.web import file_server, trusted_tls


@dataclass
class Place:
    """`url`, `put` and `files` take and give literal names, relative to one empty directory."""

    config: dict
    url: Callable
    put: Callable
    files: Callable
    lists: bool = True


def directory_place(config, url, directory, **options):
    return Place(
        config,
        url,
        lambda files: write_tree(directory, files),
        lambda: read_tree(directory),
        **options,
    )


@contextmanager
def s3_place(server):
    bucket = server.new_bucket()
    yield Place(
        {"GenericS3": [bucket.entry()]},
        bucket.url,
        lambda files: [bucket.put(name, content) for name, content in files.items()],
        lambda: {key: body for key, body in bucket.contents().items() if not key.endswith("/")},
    )


def moto(request, directory):
    return s3_place(request.getfixturevalue("moto"))


def minio(request, directory):
    return s3_place(request.getfixturevalue("minio"))


@contextmanager
def blob_place(bucket):
    yield Place(
        bucket.config(),
        bucket.url,
        lambda files: [bucket.put(name, content) for name, content in files.items()],
        bucket.files,
    )


def gcs(request, directory):
    return blob_place(request.getfixturevalue("gcs_emulator").new_bucket())


def azure(request, directory):
    return blob_place(request.getfixturevalue("azurite").new_bucket())


@contextmanager
def azure_sas(request, directory):
    container = request.getfixturevalue("azurite").new_bucket()
    with blob_place(container) as place:
        yield Place({}, container.sas_url, place.put, place.files, lists=False)


def seaweedfs(request, directory):
    return s3_place(request.getfixturevalue("seaweedfs"))


def garage(request, directory):
    return s3_place(request.getfixturevalue("garage"))


def mount_place(bucket, directory, **settings):
    config = mounted_config(bucket, read=directory, write=directory, **settings)
    config["GenericS3"][0]["MountedRead"] = {"Volume": "results", "Prefix": "results/"}
    del config["Kubernetes"]["Storage"]["volumeMounts"][0]
    return directory_place(config, lambda name: bucket.url(f"results/{name}"), directory)


@contextmanager
def mount(request, directory):
    yield mount_place(request.getfixturevalue("moto").new_bucket(), directory)


@contextmanager
def direct_mount(request, directory):
    yield mount_place(request.getfixturevalue("moto").new_bucket(), directory, Publish="direct")


@contextmanager
def rclone(request, directory):
    yield mount_place(*request.getfixturevalue("late_mount"))


@contextmanager
def shared_volume(request, directory):
    config = {"SharedVolume": {"HostBasePath": "/shared", "ContainerBasePath": str(directory)}}
    yield directory_place(config, lambda name: f"file:///shared/{name}", directory)


def server_place(endpoint, directory, **options):
    return directory_place({}, lambda name: f"{endpoint}/{quote(name)}", directory, **options)


@contextmanager
def http(request, directory):
    with file_server(directory) as server:
        yield server_place(server.endpoint, directory, lists=False)


@contextmanager
def https(request, directory):
    tls = trusted_tls(directory.parent, request.getfixturevalue("monkeypatch"))
    with file_server(directory, tls) as server:
        yield server_place(server.endpoint, directory, lists=False)


@contextmanager
def ftp(request, directory):
    with ftp_server(directory) as server:
        yield server_place(server.endpoint, directory)


@contextmanager
def ftp_without_mlsd(request, directory):
    with ftp_server(directory, without=["MLSD"]) as server:
        yield server_place(server.endpoint, directory)


@contextmanager
def drs(request, directory):
    with drs_server(directory) as server:
        yield directory_place(server.config(), server.url, directory, lists=False)


STORES = [
    moto,
    pytest.param(minio, marks=pytest.mark.real),
    gcs,
    pytest.param(azure, marks=pytest.mark.real),
    pytest.param(azure_sas, marks=pytest.mark.real),
    pytest.param(seaweedfs, marks=pytest.mark.real),
    pytest.param(garage, marks=pytest.mark.real),
    mount,
    direct_mount,
    pytest.param(rclone, marks=pytest.mark.real),
    shared_volume,
    http,
    https,
    ftp,
    ftp_without_mlsd,
]

# For a test that only reads.
on_every_source = pytest.mark.parametrize(
    "place", [*STORES, drs], indirect=True, ids=lambda store: store.__name__
)
