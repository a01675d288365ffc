"""The tesferry client, and what the three services share."""

from tesferry.client import Client
from tesferry.connection import Credentials
from tesferry.errors import (
    ClusterError,
    IncompleteError,
    InvalidError,
    ServiceError,
    StorageError,
    TesferryError,
)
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
