import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def cluster(make_config):
    return lambda *overrides, log=None: Cluster(make_config(*overrides), log)
