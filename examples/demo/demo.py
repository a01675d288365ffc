"""Runs two tasks through a gateway, against a mock S3.

The first writes to a bucket mount whose driver exports late. The bucket starts with an older
result of the same size, which a check of size alone would accept. The second task finds its input
in the cache.
"""

import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import Template
from typing import TextIO

import boto3
from moto.server import ThreadedMotoServer
from mypy_boto3_s3 import S3Client

HERE = Path(__file__).parent
TESFERRY = Path(sys.executable).with_name("tesferry")
BUCKET, RESULT = "lab", "results/gc.txt"
GENOME = ">phage\n" + ("GGCATGCACCGTAGCT" * 5 + "\n") * 125_000
SCRIPT = """!/^>/ { all += length($0); gc += gsub(/[GC]/, "") }
END { printf "GC %.1f%%\\n", 100 * gc / all }
"""
EXPORT_DELAY = 6


def say(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def tesferry(*arguments: str | Path, stderr: int | TextIO = sys.stdout) -> str:
    """Returns what the command prints."""
    return subprocess.check_output([TESFERRY, *arguments], stderr=stderr, text=True)


@contextmanager
def gateway(config: Path) -> Iterator[dict[str, str]]:
    """Yields the variables that `tesferry tasks` needs. Its log is shown only on a failure."""
    log = config.with_name("gateway.log")
    serve = ["serve", "gateway", "--listen", "127.0.0.1:0", "--runtime", "process"]
    with (
        log.open("w") as sink,
        subprocess.Popen([TESFERRY, *serve, "--config", config], stderr=sink) as server,
    ):
        try:
            key = tesferry("keys", "create", "demo", "--config", config, stderr=sink)
            while not (serving := re.search(r'"url": "(.+?)"', log.read_text())):
                if server.poll() is not None:
                    raise RuntimeError("the gateway did not start")
                time.sleep(0.1)
            yield {"TESFERRY_SERVER": serving[1], "TESFERRY_KEY": key}
        except Exception:
            print(log.read_text(), file=sys.stderr)
            raise
        finally:
            server.terminate()


def run_task(name: str) -> None:
    """Follow the task to its end, and show the part of `tasks get` that lists its files."""
    say(f"tesferry tasks submit {name} --follow")
    task_id = tesferry("tasks", "submit", HERE / name, "--follow").split()[0]
    sections = tesferry("tasks", "get", task_id).split("\n\n")
    print("", *(each for each in sections if each.startswith(("Inputs", "Outputs"))), sep="\n")


def export_late(s3: S3Client, mount: Path) -> None:
    """Stands in for a driver such as S3 Files, which takes a write at once and exports it later."""
    while not (files := list(mount.glob("[!.]*"))):
        time.sleep(0.1)
    time.sleep(EXPORT_DELAY)
    for file in files:
        s3.put_object(Bucket=BUCKET, Key=f"results/{file.name}", Body=file.read_bytes())


def show_result(s3: S3Client) -> None:
    body = s3.get_object(Bucket=BUCKET, Key=RESULT)["Body"].read()
    say(f"s3://{BUCKET}/{RESULT} holds {body.decode()!r} ({len(body)} bytes).")


def demonstrate(endpoint: str, directory: Path) -> None:
    s3 = boto3.Session("demo", "demo", region_name="us-east-1").client("s3", endpoint_url=endpoint)
    s3.create_bucket(Bucket=BUCKET)
    s3.put_object(Bucket=BUCKET, Key="genomes/phage.fa", Body=GENOME.encode())
    s3.put_object(Bucket=BUCKET, Key=RESULT, Body=b"GC 00.0%\n")
    for mount in ("scripts", "results"):
        (directory / mount).mkdir()
    (directory / "scripts/gc.awk").write_text(SCRIPT)
    threading.Thread(target=export_late, args=(s3, directory / "results"), daemon=True).start()
    config, template = directory / "config.yaml", Template((HERE / "config.yaml").read_text())
    config.write_text(template.substitute(endpoint=endpoint, directory=directory))

    os.environ["XDG_STATE_HOME"] = str(directory)
    os.environ.pop("TESFERRY_DATABASE", None)
    with gateway(config) as variables:
        os.environ |= variables
        say(f"A gateway is up. Its bucket mount exports each file {EXPORT_DELAY} seconds late.")
        show_result(s3)
        run_task("gc-content.yaml")
        show_result(s3)
        run_task("count-lines.yaml")


def main() -> None:
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        with tempfile.TemporaryDirectory() as directory:
            host, port = server.get_host_and_port()
            demonstrate(f"http://{host}:{port}", Path(directory))
    finally:
        server.stop()


if __name__ == "__main__":
    main()
