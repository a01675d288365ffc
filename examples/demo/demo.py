"""Runs task.yaml from a read mount to a write mount, whose driver exports late.

The bucket starts with an older result of the same size, which a check of size alone would accept.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from string import Template

import boto3
from moto.server import ThreadedMotoServer
from mypy_boto3_s3 import S3Client

HERE = Path(__file__).parent
TESFERRY = Path(sys.executable).with_name("tesferry")
BUCKET, KEY = "lab", "results/gc.txt"
EXPORT_DELAY = 8


def say(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def stored(s3: S3Client) -> str:
    body = s3.get_object(Bucket=BUCKET, Key=KEY)["Body"].read()
    return f"s3://{BUCKET}/{KEY} holds {body.decode()!r} ({len(body)} bytes)"


def export_late(s3: S3Client, mount: Path) -> None:
    """Stands in for a driver such as S3 Files, which takes a write at once and exports it later."""
    while not (files := list(mount.glob("[!.]*"))):
        time.sleep(0.1)
    time.sleep(EXPORT_DELAY)
    for file in files:
        s3.put_object(Bucket=BUCKET, Key=f"results/{file.name}", Body=file.read_bytes())


def demonstrate(endpoint: str, directory: Path) -> int:
    session = boto3.Session("demo", "demo", region_name="us-east-1")
    s3 = session.client("s3", endpoint_url=endpoint)
    s3.create_bucket(Bucket=BUCKET)
    s3.put_object(Bucket=BUCKET, Key=KEY, Body=b"GC 00.0%\n")
    for mount in ("reference", "results"):
        (directory / mount).mkdir()
    (directory / "reference/phage.fa").write_text(">phage\nGGCATGCA\nCCGTAGCT\n")
    config = Template((HERE / "config.yaml").read_text())
    (directory / "config.yaml").write_text(
        config.substitute(endpoint=endpoint, directory=directory)
    )
    arguments = [str(HERE / "task.yaml"), "--config", str(directory / "config.yaml")]

    say("tesferry plan task.yaml")
    subprocess.run([TESFERRY, "plan", *arguments], check=True)

    say(f"Before the task, {stored(s3)}.")
    say(f"tesferry run task.yaml. The driver exports each file {EXPORT_DELAY} seconds late.")
    threading.Thread(target=export_late, args=(s3, directory / "results"), daemon=True).start()
    run = subprocess.run(
        [TESFERRY, "run", *arguments, "--runtime", "process"], stdout=subprocess.PIPE, check=False
    )
    say(f"The task is {json.loads(run.stdout)['state']}, and {stored(s3)}.")
    return run.returncode


def main() -> int:
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        with tempfile.TemporaryDirectory() as directory:
            host, port = server.get_host_and_port()
            return demonstrate(f"http://{host}:{port}", Path(directory))
    finally:
        server.stop()


if __name__ == "__main__":
    sys.exit(main())
