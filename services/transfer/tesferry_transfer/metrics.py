"""Prometheus metrics. Every label value is from an enum or the config, so they are bounded."""

from prometheus_client import Counter, Gauge

from tesferry.process.logs import label
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.transfer_pb2 import Route

CALLS = Gauge("tesferry_transfer_calls", "Calls in progress.", ["direction"])
FILES = Counter("tesferry_transfer_files", "Files moved.", ["store", "direction"])
BYTES = Counter("tesferry_transfer_bytes", "Bytes of the files moved.", ["store", "direction"])
RETRIES = Counter("tesferry_transfer_retries", "Requests made again.", ["store"])
ERRORS = Counter("tesferry_transfer_errors", "Files that failed.", ["store", "reason"])
TEAM_BYTES = Counter("tesferry_transfer_team_bytes", "Bytes moved, by team.", ["team", "direction"])
TEAM_ERRORS = Counter("tesferry_transfer_team_errors", "Failed files, by team.", ["team", "reason"])

# A series that is born at 1 shows no increase, so those that alerts watch start at 0.
for _route in Route.values():
    for _reason in (Reason.REASON_NO_SPACE, Reason.REASON_ACCESS_DENIED, Reason.REASON_FILESYSTEM):
        ERRORS.labels(label(Route.Name(_route)), label(Reason.Name(_reason)))
