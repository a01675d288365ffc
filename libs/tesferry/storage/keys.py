"""Which fields of a config's store entries are keys, and how entries of two configs are matched."""

from typing import NamedTuple, TypeVar

from google.protobuf.message import Message

from tesferry.v1.config_pb2 import AzureStore, Config, DrsServer, GcsStore, GenericS3, Team

Entry = TypeVar("Entry", bound=GenericS3 | GcsStore | AzureStore | DrsServer)


class _Kind(NamedTuple):
    section: str
    identity: tuple[str, ...]
    keys: tuple[str, ...]


_KINDS: dict[type[Message], _Kind] = {
    GenericS3: _Kind("generic_s3", ("endpoint", "bucket", "disabled"), ("key", "secret")),
    GcsStore: _Kind("gcs", ("endpoint", "bucket"), ("credentials",)),
    AzureStore: _Kind("azure_blob", ("endpoint", "account", "container"), ("key", "sas")),
    DrsServer: _Kind("drs", ("endpoint", "host"), ("token",)),
}


def has_keys(entry: Entry) -> bool:
    return any(getattr(entry, name) for name in _KINDS[type(entry)].keys)


def lend(donors: Config | Team, entry: Entry) -> None:
    """Give the entry the keys of the first donor that has some for the same store."""
    kind = _KINDS[type(entry)]
    for donor in filter(has_keys, getattr(donors, kind.section)):
        if all(getattr(donor, name) == getattr(entry, name) for name in kind.identity):
            for name in kind.keys:
                setattr(entry, name, getattr(donor, name))
            return


def remove(config: Config) -> None:
    """Clear the keys of every entry at the top level."""
    for kind in _KINDS.values():
        for entry in getattr(config, kind.section):
            for name in kind.keys:
                entry.ClearField(name)
