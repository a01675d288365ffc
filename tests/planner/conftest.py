import pytest

from tesferry import InvalidError
from tesferry_planner.service import PlannerService
from tests.support.services import client_of, config_of, task_of

SHARED = {"SharedVolume": {"HostBasePath": "/shared", "ContainerBasePath": "/transfer"}}


@pytest.fixture
def plan():
    """Plans the given TES fields through a real Planner service."""

    def call(config=SHARED, *, can_bind=False, **fields):
        with client_of(PlannerService(config_of(config))) as client:
            return client.plan(task_of(**fields), can_bind=can_bind)

    return call


@pytest.fixture
def refusal(plan):
    """The complaints about a task or config that must be refused, by field."""

    def call(*config, **fields):
        with pytest.raises(InvalidError) as caught:
            plan(*config, **fields)
        return {problem.field: problem.message for problem in caught.value.failures}

    return call
