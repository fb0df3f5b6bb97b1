import itertools
import shutil
import signal
import tempfile
import time

import pytest

import localray as ray
from localray.core import real_ray, system
from tests import leaks
from tests.missing import pytest_terminal_summary  # noqa: F401
from tests.support import Gate

_DYING = 5  # Seconds for processes that were killed to be gone.


def pytest_configure():
    """A background job ignores SIGINT, and nohup SIGHUP. Children inherit that, but no handler."""
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: lambda *_: None}
    for number, handler in handlers.items():
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for a timeout to pass, so one worker for each CPU would leave some idle."""
    return min(system.usable_cpus() + 2, 16)


@pytest.fixture(autouse=True)
def leak_check(monkeypatch):
    """Fails the test that leaves a process, a file, a descriptor, a segment or a thread.

    A segment has no name, so it lasts only through a process or a descriptor.
    """
    temp = tempfile.mkdtemp(prefix="lr", dir="/tmp")
    monkeypatch.setenv("RAY_TMPDIR", temp)
    monkeypatch.setenv(leaks.MARK, temp)
    monkeypatch.setenv("LOCALRAY_TOKEN_FILE", f"{temp}/token")
    monkeypatch.setenv("LOCALRAY_JOB_HISTORY", f"{temp}/jobs.sqlite")
    monkeypatch.setenv("LOCALRAY_DASHBOARD_PORT", "0")
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "LOCALRAY_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    check = leaks.LeakCheck(temp, temp)
    yield check
    ray.shutdown()
    deadline = time.monotonic() + _DYING
    while (leftovers := check.leftovers()) and time.monotonic() < deadline:
        time.sleep(0.01)
    for process in leaks.marked_processes(temp):
        process.kill()
    shutil.rmtree(temp)
    assert not leftovers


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


if real_ray.is_engine():
    from tests.differential.on_ray import *  # noqa: F403
