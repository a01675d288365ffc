import pytest

from tests.verifier.rig import Rig


@pytest.fixture
def rig(bucket):
    with Rig(bucket) as rig:
        yield rig
