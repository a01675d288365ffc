"""What a gateway needs of the machine on which it runs tasks itself."""

import resource
from dataclasses import replace

import structlog

from tesferry.errors import InvalidError, quoted
from tesferry.v1.failure_pb2 import Reason
from tesferry_gateway.settings import Settings

log = structlog.get_logger()

# A running task holds about 12. Three quarters are left to the transfer service and to callers.
_DESCRIPTORS_PER_TASK = 4 * 12


def prepared(settings: Settings) -> Settings:
    """Create the work directory, and allow no more active tasks than there are descriptors for."""
    try:
        settings.work_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidError(
            Reason.REASON_INVALID_CONFIG,
            f"the directory {quoted(str(settings.work_dir))} cannot be created: {error.strerror}. "
            "Name one that the gateway's user can write to.",
            field="Worker.WorkDir",
        ) from None
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    affordable = max(1, limit // _DESCRIPTORS_PER_TASK)
    if affordable >= settings.max_active:
        return settings
    log.warning(
        "the open-file limit lowers Gateway.MaxActive",
        max_active=affordable,
        remedy=f"raise `ulimit -n` to {settings.max_active * _DESCRIPTORS_PER_TASK}",
    )
    return replace(settings, max_active=affordable)
