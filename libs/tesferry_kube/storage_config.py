"""The volumes and mounts of `Kubernetes.Storage`, decoded strictly from their native form."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct

from tesferry.documents.findings import Findings
from tesferry.documents.schema import suggest
from tesferry.errors import quoted
from tesferry.files import paths
from tesferry.v1.config_pb2 import StorageConfig
from tesferry.v1.failure_pb2 import Reason

_SECTION = "Kubernetes.Storage"
_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")

# A shape gives each key's type, or the shape of the mapping that the key holds.
_Shape = Mapping[str, "type | _Shape"]
_VOLUME_MOUNT: _Shape = {
    "name": str,
    "mountPath": str,
    "readOnly": bool,
    "subPath": str,
    "subPathExpr": str,
    "mountPropagation": str,
    "recursiveReadOnly": str,
}
_CLAIM_TEMPLATE: _Shape = {
    "apiVersion": str,
    "kind": str,
    "metadata": {
        "name": str,
        "namespace": str,
        "labels": dict,
        "annotations": dict,
        "finalizers": list,
    },
    "spec": {
        "accessModes": list,
        "resources": {"requests": dict, "limits": dict},
        "selector": {"matchLabels": dict, "matchExpressions": list},
        "storageClassName": str,
        "volumeAttributesClassName": str,
        "volumeMode": str,
        "volumeName": str,
        "dataSource": dict,
        "dataSourceRef": dict,
    },
}
_VOLUME: _Shape = {
    "name": str,
    "persistentVolumeClaim": {"claimName": str, "readOnly": bool},
    "emptyDir": {"medium": str, "sizeLimit": str},
    "ephemeral": {
        "volumeClaimTemplate": {
            "metadata": {"labels": dict, "annotations": dict},
            "spec": _CLAIM_TEMPLATE["spec"],
        }
    },
}
_TYPE_WORDS = {str: "text, in quotes", bool: "true or false", dict: "a mapping", list: "a list"}


@dataclass(frozen=True)
class Volume:
    """An existing claim, or with no `claim_name`, a volume that is made for each task."""

    field: str
    name: str
    claim_name: str
    read_only: bool
    is_pod_local: bool = False
    """An `emptyDir` or an `ephemeral` volume, which goes with its Pod."""


@dataclass(frozen=True)
class VolumeMount:
    """One view of a volume in the transfer service. At most one of the two sub-paths is set."""

    field: str
    volume: Volume
    mount_path: str
    sub_path: str
    sub_path_expr: str
    read_only: bool


@dataclass(frozen=True)
class Storage:
    volumes: Mapping[str, Volume]
    mounts: tuple[VolumeMount, ...]


def decode_storage(section: StorageConfig) -> Storage:
    """Raises InvalidError with every problem. Templates such as `{{.TaskId}}` stay as written."""
    findings = Findings(Reason.REASON_INVALID_CONFIG)
    existing = list(_objects(section.volumes, "volumes", _VOLUME, findings))
    templates = list(
        _objects(section.volume_claim_templates, "volumeClaimTemplates", _CLAIM_TEMPLATE, findings)
    )
    views = list(_objects(section.volume_mounts, "volumeMounts", _VOLUME_MOUNT, findings))
    findings.check()

    volumes: dict[str, Volume] = {}
    for volume in (
        *(_declared_volume(*each, findings) for each in existing),
        *(_templated_claim(*each, findings) for each in templates),
    ):
        if not _DNS_LABEL.fullmatch(volume.name):
            findings.refuse(
                volume.field,
                f"{quoted(volume.name)} cannot name a volume. Give a name of at most 63 lower-case "
                "letters, digits and inner hyphens.",
            )
        if (first := volumes.setdefault(volume.name, volume)) is not volume:
            findings.refuse(volume.field, f"has the same name as {first.field}. Rename one.")
        if volume.is_pod_local and volume.name != section.workspace_volume:
            findings.refuse(
                volume.field,
                "is an emptyDir or ephemeral, which only WorkspaceVolume may be. Give it a "
                "persistentVolumeClaim.",
            )
    if section.workspace_volume and section.workspace_volume not in volumes:
        findings.refuse(
            f"{_SECTION}.WorkspaceVolume", unknown_volume(section.workspace_volume, volumes)
        )
    mounts = tuple(mount for each in views if (mount := _mount(*each, volumes, findings)))
    findings.check()
    return Storage(volumes, mounts)


def unknown_volume(name: str, volumes: Iterable[str]) -> str:
    """The complaint about a name that no volume has."""
    known = ", ".join(map(quoted, volumes))
    remedy = f"Use one of {known}." if known else f"Declare it in {_SECTION}.volumes."
    return f"{quoted(name)} is not a volume or claim template of {_SECTION}. {remedy}"


def _objects(
    structs: Iterable[Struct], key: str, shape: _Shape, findings: Findings
) -> Iterator[tuple[str, dict[str, Any]]]:
    for index, struct in enumerate(structs):
        field = f"{_SECTION}.{key}[{index}]"
        try:
            document = MessageToDict(struct)
        except ValueError:
            findings.refuse(field, "holds a number that is not finite. Put it in quotes.")
            continue
        _check_shape(field, document, shape, findings)
        yield field, document


def _check_shape(field: str, document: dict[str, Any], shape: _Shape, findings: Findings) -> None:
    for key, value in sorted(document.items()):
        place = f"{field}.{quoted(key)[1:-1]}"
        if (expected := shape.get(key)) is None:
            findings.refuse(place, f"is not a supported key. {suggest(key, shape)}")
        elif not isinstance(value, kind := expected if isinstance(expected, type) else dict):
            findings.refuse(place, f"must be {_TYPE_WORDS[kind]}.")
        elif not isinstance(expected, type):
            _check_shape(place, document[key], expected, findings)


def _declared_volume(field: str, document: dict[str, Any], findings: Findings) -> Volume:
    sources = sorted(document.keys() - {"name"})
    if len(sources) > 1:
        findings.refuse(field, f"has {' and '.join(sources)}. Keep one.")
    if sources in (["emptyDir"], ["ephemeral"]):
        return Volume(field, document.get("name", ""), "", read_only=False, is_pod_local=True)
    claim = document.get("persistentVolumeClaim", {})
    if not claim.get("claimName"):
        findings.refuse(
            f"{field}.persistentVolumeClaim.claimName",
            "is missing. Name an existing claim; outside Kubernetes any name will do.",
        )
    return Volume(
        field, document.get("name", ""), claim.get("claimName", ""), claim.get("readOnly", False)
    )


def _templated_claim(field: str, document: dict[str, Any], findings: Findings) -> Volume:
    spec = document.get("spec", {})
    if spec.get("volumeMode", "Filesystem") != "Filesystem":
        findings.refuse(f"{field}.spec.volumeMode", "must be Filesystem, since it holds files.")
    modes = spec.get("accessModes", [])
    read_only = bool(modes) and all(mode == "ReadOnlyMany" for mode in modes)
    return Volume(field, document.get("metadata", {}).get("name", ""), "", read_only)


def _mount(
    field: str, document: dict[str, Any], volumes: Mapping[str, Volume], findings: Findings
) -> VolumeMount | None:
    name, mount_path = document.get("name", ""), document.get("mountPath", "")
    sub_path, expression = document.get("subPath", ""), document.get("subPathExpr", "")
    if paths.normalise(mount_path) != mount_path.removesuffix("/") or "\0" in mount_path:
        findings.refuse(
            f"{field}.mountPath",
            f"{quoted(mount_path)} must be an absolute path below /, without `.`, `..` or `//`.",
        )
    if sub_path and expression:
        findings.refuse(field, "has both subPath and subPathExpr. Keep one.")
    for key, value in (("subPath", sub_path), ("subPathExpr", expression)):
        if value.startswith("/") or ".." in value.split("/"):
            findings.refuse(f"{field}.{key}", f"{quoted(value)} must be relative, without `..`.")
    if name not in volumes:
        findings.refuse(f"{field}.name", unknown_volume(name, volumes))
        return None
    read_only = document.get("readOnly", False)
    return VolumeMount(
        field, volumes[name], paths.normalise(mount_path), sub_path, expression, read_only
    )
