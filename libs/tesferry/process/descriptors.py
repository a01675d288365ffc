"""The lowest open-file limit under which a command works."""

import resource

from tesferry.errors import InvalidError
from tesferry.v1.failure_pb2 import Reason

_FEWEST = 32


def require_descriptors() -> None:
    """Call it before gRPC starts, which hangs when it cannot open its own descriptors."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < _FEWEST:
        raise InvalidError(
            Reason.REASON_LIMIT_EXCEEDED,
            f"the open-file limit is {limit}, and tesferry needs at least {_FEWEST}. Raise it, "
            "for example with `ulimit -n 1024`.",
        )
