import pytest


@pytest.fixture
def mount(tmp_path):
    directory = tmp_path / "mount"
    directory.mkdir()
    return directory
