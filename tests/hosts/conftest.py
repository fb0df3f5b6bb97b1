import pytest

import localray as ray
from tests.hosts.lab import Lab

# With these, a link may be down for 3 s. A node that is cut off ends after 5.2 s.
HEALTH = {"period_ms": 200, "failure_threshold": 5, "timeout_ms": 2000, "initial_delay_ms": 0}


@pytest.fixture
def lab(leak_check, monkeypatch):
    lab = Lab(leak_check.temp / "lab", monkeypatch)
    yield lab
    ray.shutdown()
    lab.close()


@pytest.fixture
def impatient(monkeypatch):
    for name, value in HEALTH.items():
        monkeypatch.setenv(f"RAY_health_check_{name}", str(value))
