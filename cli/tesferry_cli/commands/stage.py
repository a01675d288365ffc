"""`tesferry stage`."""

from pathlib import Path

import click

from tesferry.v1.config_pb2 import Config
from tesferry.v1.task_pb2 import Task
from tesferry_cli import local
from tesferry_cli.commands import options
from tesferry_cli.services import Remotes
from tesferry_worker.lifecycle import Worker


@click.command()
@options.task_argument
@options.config_option
@options.team_option
@options.work_dir_option(required=True)
@options.remote_options
def stage(task: Task, config: Config, team: str, work_dir: Path, remotes: Remotes) -> None:
    """Put a task's inputs in a workspace.

    TASK is a TES task in JSON or YAML, or - for standard input.
    """
    local.run_and_report(
        task, config, remotes, work_dir, services=("transfer",), phases=Worker.stage, team=team
    )
