import pytest

from support.deployment import Deployment


@pytest.fixture(scope="session")
def deployment(tmp_path_factory):
    return Deployment(tmp_path_factory.mktemp("deployment"))
