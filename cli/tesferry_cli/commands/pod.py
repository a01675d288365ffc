"""`tesferry pod`."""

import click

from tesferry.v1.config_pb2 import Config
from tesferry_cli.certificates import provide_certificates
from tesferry_cli.commands import options
from tesferry_kube.api import Api
from tesferry_kube.settings import jobs_namespace
from tesferry_worker.pod.main import run_worker


@click.group()
def pod() -> None:
    """The programs of tesferry's own Jobs."""


@pod.command()
@click.argument("task_id")
@click.option("--namespace", required=True, help="The task's namespace.")
@click.option("--name", envvar="POD_NAME", required=True, help="This Pod's name.")
def work(task_id: str, namespace: str, name: str) -> None:
    """Be the worker of a submitted task."""
    run_worker(namespace, task_id, name)


@pod.command()
@options.config_option
@click.option("--namespace", required=True, help="The services' namespace.")
def certificates(config: Config, namespace: str) -> None:
    """Create the TLS Secrets that do not exist."""
    provide_certificates(Api(namespace), Api(jobs_namespace(config)))
