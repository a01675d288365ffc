"""Where a gateway keeps its database and its other state."""

import hashlib
import os
from pathlib import Path

from tesferry import teams
from tesferry.v1.config_pb2 import Config

DATABASE_VARIABLE = "TESFERRY_DATABASE"


def state_directory() -> Path:
    return Path(
        os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "tesferry"
    )


def workspace_directory(config: Config) -> Path:
    """Where the tasks of a gateway on one machine have their workspaces."""
    return Path(config.worker.work_dir or state_directory() / "workspaces").resolve()


def slurm_directory(config: Config) -> Path:
    """What a gateway shares with Slurm's nodes. Links stay, since they may differ there."""
    return Path(config.slurm.directory or state_directory()).absolute()


def slurm_workspaces(config: Config, records: Path) -> Path:
    """On a scratch disk each gateway has its own directory, from which it removes all strays."""
    if config.slurm.scratch_dir:
        own = f"tesferry-{hashlib.sha256(os.fsencode(records)).hexdigest()[:12]}"
        return Path(config.slurm.scratch_dir, own)
    return Path(config.worker.work_dir or slurm_directory(config) / "workspaces").absolute()


def cache_directory(config: Config) -> str:
    """Where a gateway on one machine has its input cache.

    Outputs are linked into it, so by default it is on the disk of the workspaces, unless tasks
    could reach it there.
    """
    if config.transfer.cache.directory:
        return config.transfer.cache.directory
    state, workspaces = state_directory().resolve(), workspace_directory(config)
    shared = config.shared_volume
    reachable = filter(
        None, (shared.container_base_path, *shared.read_only_paths, *teams.mount_paths(config))
    )
    is_private = not any(workspaces.is_relative_to(Path(each).resolve()) for each in reachable)
    if is_private and device_of(workspaces) != device_of(state):
        return str(workspaces / ".cache")  # No task's id starts with a dot.
    return str(state / "cache")


def device_of(path: Path) -> int:
    """That of a directory which may not exist yet."""
    return nearest_existing(path).stat().st_dev


def nearest_existing(path: Path) -> Path:
    """`path`, or else the directory in which creating it would begin."""
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def records_beside(database_file: str | Path) -> Path:
    """Where a gateway with this SQLite database keeps the records of its tasks."""
    return Path(f"{os.path.realpath(database_file)}-records")


def database_url(config: Config) -> str:
    default = f"sqlite:///{state_directory() / 'gateway.db'}"
    return os.environ.get(DATABASE_VARIABLE) or config.gateway.database or default
