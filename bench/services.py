"""Services in processes of their own, for timing calls with start-up aside."""

from contextlib import ExitStack, contextmanager
from subprocess import DEVNULL

from bench.files import save
from tesferry import Client
from tests.support.processes import BIN, background, wait_until


@contextmanager
def served(config, scratch):
    """A client of all three services."""
    path = save(scratch / "config.json", config)
    addresses = {name: f"unix:{scratch}/{name}" for name in ("planner", "transfer", "verifier")}
    with ExitStack() as running:
        for name, address in addresses.items():
            (scratch / name).unlink(missing_ok=True)
            serve = (BIN / "tesferry", "serve", name, "--config", path, "--listen", address)
            running.enter_context(background(*serve, stderr=DEVNULL))
        wait_until(lambda: all((scratch / name).exists() for name in addresses))
        yield running.enter_context(Client(**addresses))
