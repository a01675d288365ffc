from contextlib import ExitStack

import pytest

from tests.cache.rig import CacheRig, Origin
from tests.support.proxy import fault_proxy


@pytest.fixture
def origin():
    origin = Origin()
    with fault_proxy("", origin.rule) as origin.server:
        yield origin
        origin.open_gate()


@pytest.fixture
def rig(tmp_path):
    with ExitStack() as running:
        yield CacheRig(tmp_path, running)
