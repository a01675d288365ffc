"""Names in the input cache that the transfer service, runtimes and Pod manifests must agree on."""

import hashlib
from collections.abc import Sequence
from copy import copy
from urllib.parse import quote

from tesferry.files import paths
from tesferry.v1.config_pb2 import CacheConfig
from tesferry.v1.plan_pb2 import Bind, StoragePlan

CACHE_VOLUME = "tesferry-cache"
# Each bind is a mount, of which a container can have only so many.
MOST_BINDS = 100


def part_name(config: CacheConfig, team: str) -> str:
    """The directory of the cache that a team's tasks use."""
    return "shared" if team in config.shared_by_teams else f"team-{quote(team, safe='')}"


def task_directory(task_id: str, workspace: str) -> str:
    """Where in its part a task keeps the files that its executors mount."""
    identity = f"{task_id}\0{paths.normalise(workspace)}".encode()
    return f"tasks/{hashlib.sha256(identity).hexdigest()[:32]}"


def cache_bind(config: CacheConfig, team: str, task_id: str, workspace: str, path: str) -> Bind:
    """The bind of a container path. Its `sub_path` is relative to the team's part."""
    sub_path = f"{task_directory(task_id, workspace)}/files{path}"
    source = paths.normalise(f"{config.directory}/{part_name(config, team)}/{sub_path}")
    return Bind(path=path, source=source, volume=CACHE_VOLUME, sub_path=sub_path)


def with_binds(plan: StoragePlan, binds: Sequence[Bind]) -> StoragePlan:
    """The plan for executors and publishing, once staging has left `binds` in the cache."""
    if not binds:
        return plan
    bound, replaced = copy(plan), {bind.path for bind in binds}
    bound.binds.extend(binds)
    del bound.mounts[:]
    bound.mounts.extend(mount for mount in plan.mounts if mount.path not in replaced)
    return bound
