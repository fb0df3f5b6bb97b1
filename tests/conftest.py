import itertools

import pytest

import localray as ray
from tests.support import Gate


@pytest.fixture
def runtime(request):
    """A fresh runtime with two CPUs. `@pytest.mark.init(...)` changes its options."""
    marker = request.node.get_closest_marker("init")
    yield ray.init("local", **{"num_cpus": 2, **(marker.kwargs if marker else {})})
    ray.shutdown()


@pytest.fixture
def new_gate(tmp_path):
    numbers = itertools.count()
    return lambda: Gate(tmp_path / f"gate-{next(numbers)}")


@pytest.fixture
def gate(new_gate):
    return new_gate()
