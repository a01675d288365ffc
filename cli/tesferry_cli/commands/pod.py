"""`tesferry pod`."""

import sys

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
@click.option("--stage", is_flag=True, help="Be the init container of a task's single Pod.")
def work(task_id: str, namespace: str, name: str, stage: bool) -> None:
    """Be the worker of a submitted task."""
    sys.exit(run_worker(namespace, task_id, name, is_init_container=stage))


@pod.command()
@options.config_option
@click.option("--namespace", required=True, help="The services' namespace.")
def certificates(config: Config, namespace: str) -> None:
    """Create the TLS Secrets that do not exist."""
    provide_certificates(Api(namespace), Api(jobs_namespace(config)))
