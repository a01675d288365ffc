from contextlib import ExitStack

import pytest

from tests.support.ferry import running_ferry


@pytest.fixture
def start(tmp_path):
    """Starts the services on a config, and stops them when the test ends."""
    with ExitStack() as running:
        yield lambda config: running.enter_context(running_ferry(config, tmp_path / "workspace"))
