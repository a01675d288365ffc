"""The open-file limit."""

import resource

from tesferry.errors import InvalidError
from tesferry.v1.failure_pb2 import Reason

_FEWEST = 48
# Child processes inherit it, and some are slow to start under a limit of millions.
_PLENTY = 65_536


def require_descriptors() -> None:
    """Call it before gRPC starts, which hangs when it cannot open its own descriptors."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < _FEWEST:
        raise InvalidError(
            Reason.REASON_LIMIT_EXCEEDED,
            f"the open-file limit is {limit}, and tesferry needs at least {_FEWEST}. Raise it, "
            "for example with `ulimit -n 1024`.",
        )


def raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 is meant to be raised by programs that need more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _PLENTY)), hard))
