import pytest

from tesferry_gateway import admission
from tests.gateway.rig import Rig
from tests.support.postgres import postgres_server


@pytest.fixture(autouse=True)
def planner_seconds(monkeypatch):
    """A stall must not let an invalid task in unchecked. Returns the limit that this replaces."""
    usual = admission.PLANNER_SECONDS
    monkeypatch.setattr(admission, "PLANNER_SECONDS", 60)
    return usual


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.real)])
def database_url(request, tmp_path):
    """Runs a test on SQLite in `make test`, and on PostgreSQL in `make test-real`."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/tasks.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def rig(database_url, tmp_path):
    with Rig(database_url, tmp_path) as rig:
        yield rig
