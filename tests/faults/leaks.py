"""What a served process holds after some work that it did not hold before."""

import signal
import time
from dataclasses import dataclass

from tests.support.processes import wait_until

# Connections that are kept alive for the next request: the sizes of each service's pools.
POOLED_CONNECTIONS = {"planner": 0, "transfer": 64, "verifier": 96}
# Bounded caches and free lists make an idle heap vary.
HEAP_ALLOWANCE = 1 << 20
POOLED_THREAD_BYTES = 8 << 10


def census(served):
    """The counts of `census.py`, once two in a row show the same threads and descriptors."""

    def taken():
        return [line for line in served.lines() if line["event"] == "census"]

    def take():
        earlier = len(taken())
        served.process.send_signal(signal.SIGUSR1)
        return wait_until(lambda: taken()[earlier:])[0]

    latest = take()
    for _ in range(20):
        time.sleep(0.3)
        previous, latest = latest, take()
        if all(previous[key] == latest[key] for key in ("threads", "descriptors")):
            break
    return latest


@dataclass
class Leak:
    service: str
    before: dict
    after: dict

    def growth(self, key):
        return self.after[key] - self.before[key]

    @property
    def descriptors(self):
        unpooled = self.after["connections"] - POOLED_CONNECTIONS[self.service]
        return max(0, self.growth("descriptors")) + max(0, unpooled)

    @property
    def threads(self):
        return max(0, self.growth("threads"))

    @property
    def memory(self):
        allowed = HEAP_ALLOWANCE + self.growth("pooled_threads") * POOLED_THREAD_BYTES
        return max(0, self.growth("heap_bytes") - allowed)
