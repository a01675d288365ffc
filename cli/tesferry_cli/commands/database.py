"""`tesferry database`. The gateway's libraries load late, so that `tesferry --help` stays quick."""

import os
from contextlib import ExitStack
from pathlib import Path

import click

from tesferry import InvalidError, TesferryError, state_paths
from tesferry.errors import counted, quoted
from tesferry.v1.config_pb2 import Config
from tesferry.v1.failure_pb2 import Reason
from tesferry_cli.commands import options


@click.group()
def database() -> None:
    """Back up and restore the gateway's database, of either kind. Give these its --config."""


@database.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.config_option
def backup(file: Path, config: Config) -> None:
    """Write all tasks and keys to FILE, whether or not the gateway runs. It holds secrets."""
    from tesferry_cli.gateway_process import records_directory
    from tesferry_gateway.database.backups import back_up
    from tesferry_gateway.database.connections import Database

    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise click.BadParameter(
            "name a regular file in a directory that exists.", param_hint="FILE"
        )
    with Database(state_paths.database_url(config), revision=None) as source:
        contents = back_up(source, file, records_directory(source).resolve())
    click.echo(f"Backed up {contents}.")


@database.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--replace", is_flag=True, help="Delete the tasks and keys that the database has.")
@click.option("--pause", is_flag=True, help="Start no task until `tesferry queue resume`.")
@options.config_option
def restore(file: Path, replace: bool, pause: bool, config: Config) -> None:
    """Fill the config's database from FILE, while no gateway uses it."""
    from tesferry_cli.gateway_process import records_directory, sole_user_of
    from tesferry_cli.release_log import delete_release_log, submissions_in
    from tesferry_gateway.database import backups
    from tesferry_gateway.database.connections import Database, sole_gateway
    from tesferry_gateway.tasks.pauses import EVERY_TEAM, Pauses
    from tesferry_gateway.tasks.restoring import mark_submitted

    with ExitStack() as stack:
        source = stack.enter_context(backups.opened_backup(file))
        target = stack.enter_context(Database(state_paths.database_url(config)))
        try:
            stack.enter_context(sole_gateway(target, runs_tasks=True))
        except InvalidError:
            raise InvalidError(
                Reason.REASON_CONFLICT,
                "a gateway is using it.",
                remedy="Stop every replica first. Running tasks go on.",
                field="Gateway.Database",
            ) from None
        records = backups.records_of(source, file)
        try:
            if records.is_dir():
                stack.enter_context(sole_user_of(records))
            is_in_use = False
        except TesferryError:
            is_in_use = True
        doubtful = mark_submitted(source, target, None if is_in_use else submissions_in(records))
        if pause or doubtful:
            Pauses(source).pause(EVERY_TEAM)
        contents = backups.restore(source, target, replace=replace)
        click.echo(f"Restored {contents}. A key that was revoked since the backup works again.")
        if doubtful:
            click.echo(
                f"warning: the queue is paused, because {counted(doubtful, 'queued task')} may "
                "have run since the backup. Start the gateway, cancel those that have, and run "
                "`tesferry queue resume`.",
                err=True,
            )
        elif pause:
            click.echo("The queue is paused. Start the gateway, and run `tesferry queue resume`.")
        _link_records(records, own := records_directory(target), is_in_use=is_in_use)
        if not is_in_use and own.resolve() != records.resolve():
            delete_release_log(records)


def _link_records(old: Path, new: Path, *, is_in_use: bool) -> None:
    """Give a new database the running and kept tasks of this machine.

    It is a link, because their workers have the old path.
    """
    if old.resolve() == new.resolve() or not _has_records(old):
        return
    if is_in_use or os.path.lexists(new):
        cause = "their gateway still runs" if is_in_use else f"{quoted(str(new))} exists"
        click.echo(
            f"warning: this database does not get the running and kept tasks in "
            f"{quoted(str(old))}, because {cause}. To move them, correct that and restore again "
            "with --replace.",
            err=True,
        )
        return
    new.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    new.symlink_to(old)
    click.echo(f"The records of running and kept tasks stay in {quoted(str(old))}. Keep it.")


def _has_records(directory: Path) -> bool:
    return directory.is_dir() and any(each.is_dir() for each in directory.iterdir())
