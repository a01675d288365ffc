"""Starts the example TES server on loopback."""

from functools import partial
from pathlib import Path

import click

from examples.frontend.api import create_app
from examples.frontend.local import LocalTasks
from tesferry import Client, Credentials

PEM = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option("--port", default=8000, show_default=True)
@click.option("--planner", metavar="ADDR", required=True)
@click.option("--transfer", metavar="ADDR", default="", help="Run tasks here, not on Kubernetes.")
@click.option("--verifier", metavar="ADDR", default="", help="Needed with --transfer.")
@click.option("--work-dir", type=click.Path(resolve_path=True), help="Needed with --transfer.")
@click.option("--tls", type=(PEM, PEM, PEM), metavar="CA CERT KEY", help="Call with mutual TLS.")
@click.option("--tls-server-name", metavar="NAME", default="")
@click.argument("bwrap_options", nargs=-1)
def main(
    port: int,
    planner: str,
    transfer: str,
    verifier: str,
    work_dir: str | None,
    tls: tuple[Path, Path, Path] | None,
    tls_server_name: str,
    bwrap_options: tuple[str, ...],
) -> None:
    """Serve TES 1.1. Whatever follows -- is added to the sandbox of local executors."""
    ca, certificate, key = (file.read_bytes() for file in tls) if tls else (b"", b"", b"")
    credentials = Credentials(ca, certificate, key, server_name=tls_server_name)
    connect = partial(
        Client, planner=planner, transfer=transfer, verifier=verifier, credentials=credentials
    )
    if len({bool(transfer), bool(verifier), bool(work_dir)}) > 1:
        raise click.UsageError("Give all of --transfer, --verifier and --work-dir, or none.")
    tasks = LocalTasks(connect, work_dir, bwrap_options) if work_dir else connect()
    create_app(tasks).run("127.0.0.1", port)


main(prog_name="python -m examples.frontend")
