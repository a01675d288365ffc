"""Services as real processes, which a test may kill, start again and inspect."""

import json
import tempfile
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tesferry import Client
from tests.support.processes import BIN, background, free_port, wait_until

SERVICES = ("planner", "transfer", "verifier")
TESFERRY = (BIN / "tesferry",)


class Served:
    """One `tesferry serve` at a fixed address. Both of its streams go to the file `log`."""

    def __init__(self, name, config, directory, *flags, program=TESFERRY, tcp=False, **options):
        home = Path(tempfile.mkdtemp(dir=directory))
        (home / "config.json").write_text(json.dumps(config))
        self.log = home / "log"
        self.address = f"127.0.0.1:{free_port()}" if tcp else f"unix:{home}/socket"
        self._metrics = f"127.0.0.1:{free_port()}"
        self._command = (
            *(*program, "--debug", "serve", name, "--config", home / "config.json"),
            *("--listen", self.address, "--metrics-listen", self._metrics, *flags),
        )
        self._options = options
        self._running = ExitStack()
        self._starts = 0

    def launch(self):
        with self.log.open("ab") as log:
            started = background(*self._command, stdout=log, stderr=log, **self._options)
            self.process = self._running.enter_context(started)
        self._starts += 1

    def await_serving(self):
        def is_serving():
            assert self.process.poll() is None, self.log.read_text()
            return self.log.read_text().count('"event": "serving"') == self._starts

        wait_until(is_serving)

    def kill(self):
        """End the process with SIGKILL, and wait for that."""
        self._running.close()

    def restart(self):
        self.kill()
        self.launch()
        self.await_serving()

    def lines(self):
        """What the service has logged, without the plain lines of gRPC's own core."""
        return [json.loads(line) for line in self.log.read_text().splitlines() if line[:1] == "{"]

    def exposition(self):
        with urllib.request.urlopen(f"http://{self._metrics}/metrics", timeout=60) as response:
            return response.read().decode()

    def families(self):
        return list(text_string_to_metric_families(self.exposition()))

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        samples = (sample for family in self.families() for sample in family.samples)
        return sum(
            sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


class Fleet(dict):
    """Served services by name."""

    def client(self, **options):
        return Client(**{name: served.address for name, served in self.items()}, **options)

    def flags(self):
        """The flags that make a command use these services."""
        return [f"--{name}={served.address}" for name, served in self.items()]


@contextmanager
def running_fleet(config, *flags, names=SERVICES, **options):
    # Not below a test's own directory, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory() as directory, ExitStack() as running:
        fleet = Fleet({name: Served(name, config, directory, *flags, **options) for name in names})
        for served in fleet.values():
            running.callback(served.kill)
            served.launch()
        for served in fleet.values():
            served.await_serving()
        yield fleet
