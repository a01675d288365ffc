"""`tesferry cache`."""

import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import click

from tesferry.errors import InvalidError, from_os_error, quoted
from tesferry.storage.cache_layout import part_name
from tesferry.v1.config_pb2 import Config
from tesferry.v1.failure_pb2 import Reason
from tesferry_cli.commands import options
from tesferry_transfer.cache.parts import GIB, CachePart, every_part, read_record
from tesferry_transfer.cache.watchdog import Pulse


@click.command()
@options.config_option
@click.option("--team", metavar="TEAM", help="Only this team's part.")
@click.option(
    "--prune-to",
    type=click.FloatRange(0, 2**30),
    metavar="GIB",
    help="First remove leftovers, and evict each part down to this size. 0 empties it.",
)
@click.option("--json", "as_json", is_flag=True, help="Print each part as a line of JSON.")
def cache(config: Config, team: str | None, prune_to: float | None, as_json: bool) -> None:
    """Show the input cache, and prune it.

    It is safe while tasks run: what they use is spared.
    """
    settings = config.transfer.cache
    if not settings.directory:
        raise InvalidError(
            Reason.REASON_NOT_CONFIGURED,
            "is not set. Give --config the file that sets it.",
            field="Transfer.Cache.Directory",
        )
    try:
        parts = [p for p in every_part(settings) if not team or p.name == part_name(settings, team)]
        for part in parts:
            if prune_to is not None:
                part.prune(int(prune_to * GIB), Pulse())
            summary = _summary(part)
            click.echo(json.dumps(summary) if as_json else "\n".join(_lines(summary)))
    except OSError as error:
        raise from_os_error(error, os.fsdecode(error.filename or settings.directory)) from None
    if not (parts or as_json):
        click.echo(f"{quoted(settings.directory)} holds nothing.")


def _summary(part: CachePart) -> dict[str, Any]:
    contents = part.contents(Pulse())
    files = [
        {"url": record.url, "size_bytes": record.size, "state": "filling", "last_used": ""}
        for record in contents.fills.values()
    ]
    for entry in reversed(contents.entries):
        record = read_record(entry.path)
        used = datetime.fromtimestamp(entry.last_used_ns // 10**9, UTC)
        files.append(
            {
                "url": record.url if record else "",
                "size_bytes": entry.size,
                "state": "in use" if entry.is_in_use else "idle",
                "last_used": f"{used:%Y-%m-%dT%H:%M:%SZ}",
            }
        )
    sizes = {"size_bytes": contents.size, "max_bytes": part.max_bytes}
    return {"part": part.name, **sizes, "files": files}


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    used, most = summary["size_bytes"] / GIB, summary["max_bytes"] / GIB
    yield f"{summary['part']}: {used:.2f} of {most:.2f} GiB"
    for file in summary["files"]:
        size = file["size_bytes"] / GIB
        yield f"  {size:8.2f} GiB  {file['state']:7}  {file['last_used']:20}  {quoted(file['url'])}"
