"""Whether this machine can run executors."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from tesferry.errors import quoted
from tesferry.process.clock import SYSTEM_CLOCK
from tesferry.state_paths import nearest_existing
from tesferry.v1.config_pb2 import Config
from tesferry_cli.doctor.checkup import is_for_kubernetes
from tesferry_cli.doctor.report import Section
from tesferry_worker.runtimes import apptainer, container
from tesferry_worker.runtimes.apptainer_images import ImageDirectory
from tesferry_worker.runtimes.choice import find_engine, probe_runtime
from tesferry_worker.runtimes.engine import ENGINES, Engine


def check_machine(section: Section, config: Config, runtime: str | None, *, is_named: bool) -> None:
    """Unless it `is_named`, this is left out where tasks are for Kubernetes."""
    if not is_named:
        if is_for_kubernetes(config):
            return
        if not any(map(shutil.which, (*ENGINES, "apptainer"))):
            remedy = "To run tasks here, install one, or name another runtime with --runtime."
            section.skip("container", "none of podman, docker and apptainer is installed.", remedy)
            return
    with section.checking(runtime or "container"):
        if runtime in (None, "container", "apptainer"):
            if engine := find_engine(runtime):
                works = _check_container(section, config, engine)
            else:
                works = _check_apptainer(section, config)
            if not works:
                return
        choice = probe_runtime(runtime, config)
        if choice.name in ("sandbox", "process"):
            section.ok(choice.name, "this runtime works here, and ignores a task's image.")
        elif not choice.can_filter:
            section.warn(
                "network",
                "no firewall can be loaded, so executors reach this machine and its cloud role.",
                f"Install nftables{'' if choice.engine else ' and slirp4netns'}, or set "
                "Executors.Network.",
            )


def _check_apptainer(section: Section, config: Config) -> bool:
    images = ImageDirectory(config.apptainer, SYSTEM_CLOCK).path
    nearest = nearest_existing(Path(config.worker.work_dir or tempfile.gettempdir()))
    if not os.access(nearest_existing(images), os.W_OK):
        problem = f"images cannot be written to {quoted(str(images))}"
        remedy = "Set Apptainer.ImageDir to a directory of this user's."
    elif problem := apptainer.probe(nearest, with_conversion=True):
        remedy = f"Make `apptainer exec --userns --overlay DIR` work in {quoted(str(nearest))}."
    else:
        section.ok("apptainer", "it converted an image, and started a container that could write.")
        return True
    section.fail("apptainer", f"{problem.rstrip('.')}.", remedy)
    return False


def _check_container(section: Section, config: Config, engine: Engine) -> bool:
    if sys.platform != "linux":
        why = f"{engine.name} answers, but this machine's tools cannot run in a container."
        section.skip("container", why, "Try a task with `tesferry run`.")
        return False
    nearest = nearest_existing(Path(config.worker.work_dir or tempfile.gettempdir()))
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".tesferry-") as workspace:
        problem = container.try_workspace(engine, os.path.abspath(workspace))
    if problem:
        section.fail(
            "container",
            f"{engine.name} answers, but no container could write in {quoted(str(nearest))}: "
            f"{problem.rstrip('.')}.",
            f"Make `{engine.name} run` work for this user, with an engine that sees "
            "Worker.WorkDir at the same path. Or use --runtime sandbox.",
        )
    else:
        section.ok("container", f"{engine.name} started one, which wrote to a workspace.")
    return not problem
