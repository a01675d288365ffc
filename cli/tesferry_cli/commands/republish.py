"""`tesferry republish`."""

import click

from tesferry.v1.config_pb2 import Config
from tesferry_cli.commands import options
from tesferry_cli.services import Remotes
from tesferry_cli.submitted import republish_on_cluster


@click.command()
@click.argument("task_id", metavar="ID")
@options.config_option
@options.remote_options
def republish(task_id: str, config: Config, remotes: Remotes) -> None:
    """Publish the kept workspace of a task on Kubernetes again, and verify it.

    No executor runs again. For a workspace on this machine, use `tesferry publish`.
    """
    republish_on_cluster(task_id, config, remotes)
