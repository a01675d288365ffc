"""The fewest mounts that cover a task's paths, and what staging must create for them."""

from collections.abc import Sequence

from tesferry.errors import quoted
from tesferry.v1.plan_pb2 import Mount, StoragePlan
from tesferry_planner import image
from tesferry_planner.entries import is_declared_directory
from tesferry_planner.findings import Findings
from tesferry_planner.layout import Layout
from tesferry_planner.trie import Place

_MOST_CAUSES = 20


def check_mounts(layout: Layout, forbidden: Sequence[str], findings: Findings) -> None:
    for field, place in layout.needs:
        if why := image.refusal(place.path, forbidden):
            findings.refuse(
                field,
                f"needs a mount at {quoted(place.path)}, {why}. Move it into a directory of its "
                "own, such as one below /tes.",
            )


def plan_mounts(layout: Layout, plan: StoragePlan, findings: Findings) -> None:
    """Fill in `mounts`, `directories` and `empty_files`. Inputs in `binds` get no mount."""
    bound = {bind.path for bind in plan.binds}
    needs = [need for need in layout.needs if need.place.path not in bound]
    outermost = _outermost(layout.places, {need.place for need in needs})
    roots = sorted(
        (place for place, root in outermost.items() if place is root), key=lambda root: root.path
    )
    mounts = {root: plan.mounts.add(path=root.path, sub_path=root.path[1:]) for root in roots}
    for field, place in needs:
        _add_cause(mounts[outermost[place]], field)

    for root, mount in mounts.items():
        is_directory = is_declared_directory(root.input) if root.input else not root.file_by
        if image.may_hide_files(root.path, is_directory=is_directory):
            findings.warn(
                mount.causes[0],
                f"the mount at {quoted(root.path)} hides whatever the image has there. If the "
                "image needs it, use another directory, such as one below /tes.",
            )
    for field, place in layout.stdins:
        if place not in outermost:
            findings.warn(
                field, f"no mount covers {quoted(place.path)}, so the image must have it."
            )

    empty = [root for root in roots if not root.input]
    plan.empty_files.extend(root.path for root in empty if root.file_by)
    plan.directories.extend(_directories(layout, {root for root in empty if not root.file_by}))


def _outermost(places: list[Place], needed: set[Place]) -> dict[Place, Place]:
    """For each covered place, the highest needed place at or above it."""
    outermost: dict[Place, Place] = {}
    for place in places:
        if place.parent in outermost:
            outermost[place] = outermost[place.parent]
        elif place in needed:
            outermost[place] = place
    return outermost


def _add_cause(mount: Mount, field: str) -> None:
    if len(mount.causes) < _MOST_CAUSES:
        mount.causes.append(field)
    else:
        mount.more_causes += 1


def _directories(layout: Layout, roots: set[Place]) -> list[str]:
    # Below a workdir, tools make their own directories, and some fail if one is there already.
    parents = {
        place
        for place in layout.output_parents
        if not any(above.is_workdir for above in place.ancestors())
    }
    return sorted(
        place.path
        for place in roots | parents | layout.directories
        if place.path != "/" and not _is_left_to_an_input(place)
    )


def _is_left_to_an_input(place: Place) -> bool:
    """Whether a directory here could collide with an input that turns out to be a file."""
    return place.input is not None or any(
        above.input and not is_declared_directory(above.input) for above in place.ancestors()
    )
