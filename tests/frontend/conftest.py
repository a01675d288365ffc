from contextlib import ExitStack

import pytest

from tesferry_planner.service import PlannerService
from tesferry_transfer.service import TransferService
from tesferry_verifier.service import VerifierService
from tests.frontend.engines import installed_engines
from tests.frontend.server import frontend
from tests.support.services import config_of, serving


@pytest.fixture(scope="session")
def engines():
    return installed_engines()


@pytest.fixture
def start(tmp_path):
    """Starts the three services with a config, and the example server in front of them."""
    with ExitStack() as stack:

        def start(document, *bwrap_options):
            config = config_of(document)
            services = PlannerService(config), TransferService(config), VerifierService(config)
            address = stack.enter_context(serving(*services))
            flags = [f"--{name}={address}" for name in ("planner", "transfer", "verifier")]
            flags += ["--work-dir", tmp_path / "workspaces", "--", *bwrap_options]
            return stack.enter_context(frontend(*flags))

        yield start


@pytest.fixture
def planner():
    with serving(PlannerService(config_of({}))) as address:
        yield address
