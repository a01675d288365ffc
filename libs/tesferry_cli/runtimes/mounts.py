"""A plan's mounts and binds as paths on this machine, checked before each executor.

The kernel follows links in the source of a mount, on the host. No process of an earlier executor
is left when these checks run, so what they find still holds when the runtime mounts it.
"""

from typing import NamedTuple

from tesferry import StorageError, paths
from tesferry.errors import quoted
from tesferry.rooted import Root, from_os_error
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import Bind, StoragePlan


class HostMount(NamedTuple):
    source: str
    target: str
    read_only: bool


def host_mounts(plan: StoragePlan, workspace: Root) -> list[HostMount]:
    """What an executor mounts, in order: parts of the workspace, then bound inputs."""
    mounts = []
    for mount in plan.mounts:
        _require_no_link(workspace, mount.sub_path)
        mounts.append(HostMount(paths.join(workspace.path, mount.sub_path), mount.path, False))
    for bind in plan.binds:
        if is_mounted(plan, bind.path):  # Its mount point is then in an executor's hands.
            _require_no_link(workspace, bind.path.lstrip("/"))
        root, name = _on_read_mount(plan, bind)
        with Root(root) as read_mount, read_mount.locate(name) as place:
            mounts.append(HostMount(paths.join(root, place.path), bind.path, True))
    return mounts


def is_mounted(plan: StoragePlan, path: str) -> bool:
    """Whether executors find this container path in the workspace."""
    return any(paths.contains(mount.path, path) for mount in plan.mounts)


def open_bound(plan: StoragePlan, path: str) -> int | None:
    """A descriptor of the file at a container path, if that is in a bound input."""
    for bind in plan.binds:
        if (rest := paths.below(path, bind.path)) is not None:
            root, name = _on_read_mount(plan, bind)
            with Root(root) as read_mount:
                if not rest:
                    return read_mount.open(name)
                with Root(name, inside=read_mount, seen_as=[bind.path]) as directory:
                    return directory.open(rest)
    return None


def _on_read_mount(plan: StoragePlan, bind: Bind) -> tuple[str, str]:
    """The root of the route that a bind comes from, and its name there."""
    roots = (route.root for route in plan.s3_read_mounts)
    root = max((root for root in roots if paths.contains(root, bind.source)), key=len)
    return root, paths.below(bind.source, root) or ""


def _require_no_link(workspace: Root, sub_path: str) -> None:
    try:
        with workspace.locate(sub_path) as place:
            is_itself = place.path == sub_path
    except OSError as error:
        raise from_os_error(error, f"/{sub_path}") from None
    except StorageError:
        is_itself = False
    if not is_itself:
        raise StorageError(
            Reason.REASON_UNSAFE_PATH,
            f"{quoted('/' + sub_path)} cannot be mounted: it, or a directory above it, has "
            "become a link. Leave the task's declared paths in place.",
        )
