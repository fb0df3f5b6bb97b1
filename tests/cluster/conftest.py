import pytest

from localray.cluster_utils import Cluster


@pytest.fixture
def cluster(leak_check):
    """A cluster with no node yet."""
    with Cluster() as cluster:
        yield cluster
