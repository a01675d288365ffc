"""The tesferry client, and what the three services share."""

from importlib import import_module
from typing import TYPE_CHECKING

from tesferry.errors import (
    CanceledError,
    ClusterError,
    IncompleteError,
    InvalidError,
    ServiceError,
    StorageError,
    TesferryError,
)

if TYPE_CHECKING:
    from tesferry.client import Client
    from tesferry.documents.tasks import parse_task, task_document
    from tesferry.outcomes import Publication, Staging, Verification
    from tesferry.process.cancellation import CancelToken
    from tesferry.rpc.connection import Credentials

__all__ = [
    "CancelToken",
    "CanceledError",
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

_MODULES = {
    "CancelToken": "process.cancellation",
    "Client": "client",
    "Credentials": "rpc.connection",
    "Publication": "outcomes",
    "Staging": "outcomes",
    "Verification": "outcomes",
    "parse_task": "documents.tasks",
    "task_document": "documents.tasks",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that code which needs no gRPC does not wait for it."""
        if name not in _MODULES:
            raise AttributeError(f"module 'tesferry' has no attribute {name!r}")
        return getattr(import_module(f"tesferry.{_MODULES[name]}"), name)
