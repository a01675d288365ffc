"""The input cache's Prometheus metrics."""

from prometheus_client import Counter

_NAME = "tesferry_transfer_cache"

FILES = Counter(f"{_NAME}_files", "Files that the cache served or took in.", ["use"])
SAVED_BYTES = Counter(f"{_NAME}_saved_bytes", "Bytes that hits did not download.")
EVICTED_BYTES = Counter(f"{_NAME}_evicted_bytes", "Bytes evicted by this process.")
FAULTS = Counter(f"{_NAME}_faults", "Times that the cache was of no use.", ["kind"])

for _kind in ("full", "damaged", "stalled", "broken", "unfilled"):
    FAULTS.labels(_kind)
