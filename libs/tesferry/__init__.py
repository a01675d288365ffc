"""The tesferry client, and what the three services share."""

from importlib import import_module
from typing import TYPE_CHECKING

from tesferry.errors import (
    ClusterError,
    IncompleteError,
    InvalidError,
    ServiceError,
    StorageError,
    TesferryError,
)

if TYPE_CHECKING:
    from tesferry.client import Client
    from tesferry.connection import Credentials
    from tesferry.outcomes import Publication, Staging, Verification
    from tesferry.tasks import parse_task, task_document

__all__ = [
    "Client",
    "ClusterError",
    "Credentials",
    "IncompleteError",
    "InvalidError",
    "Publication",
    "ServiceError",
    "Staging",
    "StorageError",
    "TesferryError",
    "Verification",
    "parse_task",
    "task_document",
]

_HOMES = {
    "Client": "client",
    "Credentials": "connection",
    "Publication": "outcomes",
    "Staging": "outcomes",
    "Verification": "outcomes",
    "parse_task": "tasks",
    "task_document": "tasks",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that code which needs no gRPC does not wait for it."""
        if name not in _HOMES:
            raise AttributeError(f"module 'tesferry' has no attribute {name!r}")
        return getattr(import_module(f"tesferry.{_HOMES[name]}"), name)
