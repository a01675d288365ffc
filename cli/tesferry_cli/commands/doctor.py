"""`tesferry doctor`."""

import logging
import sys

import click

from tesferry.process.logs import configure_logging
from tesferry.v1.config_pb2 import Config
from tesferry_cli.commands import options
from tesferry_cli.signals import interrupt_on_signals


@click.command()
@options.config_option
@click.option(
    "--only",
    type=click.Choice(["buckets", "mounts", "cluster"]),
    multiple=True,
    help="Check just this part. May be repeated.",
)
@click.option(
    "--probe",
    is_flag=True,
    help="Publish 1 MiB through each write mount, time its export, and remove it.",
)
@click.option(
    "--wait",
    type=click.FloatRange(0, 86400, min_open=True),
    metavar="SECONDS",
    help="How long to wait for a probe. Default: the mount's Timeout, but at most 300.",
)
@click.pass_context
def doctor(
    context: click.Context, config: Config, only: tuple[str, ...], probe: bool, wait: float | None
) -> None:
    """Check a deployment's config, buckets, mounts and cluster.

    To try rename, it makes empty .tesferry-* files on each writable mount and removes them at
    once. Nothing else is written without --probe.
    """
    # These import all three services, which `tesferry --help` should not wait for.
    from tesferry_cli.doctor.checkup import PARTS, Checkup
    from tesferry_cli.doctor.report import Report

    if wait and not probe:
        raise click.UsageError("--wait needs --probe.")
    if probe and only and "mounts" not in only:
        raise click.UsageError("--probe writes to mounts. Add --only mounts.")
    if not context.find_root().params.get("debug"):
        configure_logging(sys.stderr, logging.ERROR)
    report = Report()
    interrupt_on_signals()
    Checkup(config, report).run(only or PARTS, probing=probe, wait=wait)
    report.print_totals()
    context.exit(1 if report.has_failures else 0)
