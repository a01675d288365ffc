import pytest

from tests.support.commands import Tesferry


@pytest.fixture
def tesferry(tmp_path):
    return Tesferry(tmp_path)
