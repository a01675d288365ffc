"""The inputs that executors can take straight from a read mount, or from the input cache."""

from collections import Counter, defaultdict
from itertools import islice

from tesferry.documents.findings import Findings
from tesferry.files import paths
from tesferry.storage import urls
from tesferry.storage.cache_layout import MOST_BINDS
from tesferry.storage.routes import find_route, is_plain_key, name_on_mount
from tesferry.v1.config_pb2 import CacheConfig, StageMode
from tesferry.v1.plan_pb2 import Bind, PlannedInput, StoragePlan
from tesferry_kube.storage_config import VolumeMount
from tesferry_planner.planning.mounted_routes import Routes
from tesferry_planner.planning.trie import PathTrie, Place


def plan_binds(
    plan: StoragePlan, trie: PathTrie, routes: Routes, findings: Findings, *, can_bind: bool
) -> list[Bind]:
    """The binds, sorted by path. Each reason for copying instead gets one warning."""
    binding = {
        each.bucket: each for each in routes.reads if each.stage == StageMode.STAGE_MODE_BIND
    }
    binds = []
    copied: dict[str, list[int]] = defaultdict(list)
    for entry in plan.inputs if binding else ():
        if urls.scheme(entry.url) != "s3":
            continue
        target = urls.s3_object(entry.url)
        route = binding.get(target.bucket)
        if not route or not find_route([route], route.endpoint, target):
            continue
        mount = routes.read_mounts[target.bucket]
        if why := _obstacle(target.key, mount, can_bind) or _overlap(trie[entry.path]):
            copied[why].append(entry.index)
            continue
        name = name_on_mount(route, target.key).removesuffix("/")
        binds.append(
            Bind(
                path=entry.path,
                source=paths.join(route.root, name),
                volume=mount.volume.name,
                sub_path=paths.join(mount.sub_path, name),
            )
        )
    for why, indices in copied.items():
        others = f" (and {len(indices) - 1} more)" if len(indices) > 1 else ""
        findings.warn(f"inputs[{indices[0]}]{others}", f"is copied, not bound, because {why}.")
    return sorted(binds, key=lambda bind: bind.path)


def plan_cache_binds(
    plan: StoragePlan, trie: PathTrie, routes: Routes, cache: CacheConfig
) -> list[str]:
    """The paths of inputs that may be bound from the cache. The others get a copy, as ever."""
    prefixes = tuple(cache.bind_prefixes)
    sources = Counter(entry.path for entry in plan.inputs) if prefixes else {}

    def may_bind(entry: PlannedInput) -> bool:
        if not entry.url.startswith(prefixes) or sources[entry.path] > 1:
            return False
        if urls.scheme(entry.url) == "s3":
            target = urls.s3_object(entry.url)
            if any(find_route([route], route.endpoint, target) for route in routes.reads):
                return False
        return not _overlap(trie[entry.path])

    return sorted(entry.path for entry in islice(filter(may_bind, plan.inputs), MOST_BINDS))


def _obstacle(key: str, mount: VolumeMount, can_bind: bool) -> str:
    if not can_bind:
        return "this runtime cannot mount inputs"
    if mount.sub_path_expr or "{{" in mount.sub_path:
        return f"{mount.field} has a subPathExpr or a template, and not a fixed subPath"
    if not is_plain_key(key):
        return "its key is not a safe file name, which staging will refuse"
    return ""


def _overlap(place: Place) -> str:
    above = list(place.ancestors())
    if place.is_published or any(each.is_published for each in above):
        return "it overlaps an output"
    if place.has_several_inputs:
        return "it is merged with another input at its path"
    if place.is_stream:
        return "it is an executor's stdin, stdout or stderr"
    if place.has_children or place.directory_by:
        return "an output or another path of the task lies at or below it"
    if any(each.input_by for each in above):
        return "it lies inside another input"
    return ""
