from contextlib import closing

import pytest

from tesferry_kube.api import Api
from tests.support.kube import api_server


@pytest.fixture
def kube(tmp_path):
    with api_server(tmp_path) as server:
        yield server


@pytest.fixture
def api(kube):
    with closing(Api("tasks")) as api:
        yield api
