import pytest

from tests.simulation import seams


@pytest.fixture(autouse=True)
def simulated_system():
    with seams.installed():
        yield
