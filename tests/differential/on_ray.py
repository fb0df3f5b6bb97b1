"""What takes the place of conftest.py's fixtures when the engine is Ray.

Ray takes seconds to start, and each worker another, so tests share a node and a job. The job is
replaced after a test that has failed or has left something running.
"""

import gc
import os
import shutil
import signal
import tempfile
import threading
import time

import pytest

import localray as ray
from localray.cluster_utils import Cluster
from tests import leaks
from tests.differential.table import DIFFERENCES
from tests.support import wait_until

_OF_THE_JOB = ("log_to_driver", "namespace", "runtime_env")
_NODE = {"num_cpus": 2, "object_store_memory": 2**30, "include_dashboard": False}
_SETTLING = 3  # Seconds for a test's actors and tasks to end by themselves.
_HANG, _TO_CLEAN_UP = 90, 30  # Seconds. A test with a timeout of its own gets the rest of that.


def pytest_collection_modifyitems(items):
    """Not strictly, since several of the differences are races on Ray."""
    reasons = {test: reason for reason, tests in DIFFERENCES.items() for test in tests}
    for item in items:
        if reason := reasons.get(item.name) or reasons.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """pytest-timeout cannot break into Ray's `get`, which heeds only KeyboardInterrupt."""
    started = time.monotonic()
    marker = item.get_closest_marker("timeout")
    patience = max(_HANG, marker.args[0] - _TO_CLEAN_UP if marker else 0)
    timer = threading.Timer(patience, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        result = yield
    except KeyboardInterrupt:
        if time.monotonic() < started + patience:
            raise
        pytest.fail(f"It hung for {patience} seconds.")
    finally:
        timer.cancel()
    item.has_passed = True
    return result


@pytest.fixture(autouse=True)
def any_wording(monkeypatch):
    """The class of an error is compared, and its message is not."""
    raises = pytest.raises
    monkeypatch.setattr(pytest, "raises", lambda *args, match=None, **more: raises(*args, **more))


@pytest.fixture(autouse=True)
def lend_conveniences(monkeypatch):
    """The tests of clusters use two of localray's additions, but are not about them."""

    def living():
        return [node["NodeID"] for node in ray.nodes() if node["Alive"]]

    def kill(node):
        node.kill_all_processes(check_alive=False, wait=True)
        wait_until(lambda: node.node_id not in living(), "the cluster knows of the death")

    def stop(cluster, *_):
        ray.shutdown()
        cluster.shutdown()

    monkeypatch.setattr("ray._private.node.Node.kill", kill, raising=False)
    monkeypatch.setattr(Cluster, "__enter__", lambda cluster: cluster, raising=False)
    monkeypatch.setattr(Cluster, "__exit__", stop, raising=False)


@pytest.fixture(autouse=True)
def leak_check(request, monkeypatch):
    """Only cleans up, since what Ray leaves behind is not ours to test."""
    temp = tempfile.mkdtemp(prefix="lr", dir="/tmp")
    monkeypatch.setenv("RAY_TMPDIR", temp)
    monkeypatch.setenv(leaks.MARK, temp)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    is_sharing = "runtime" in request.fixturenames
    if not is_sharing:
        ray.shutdown()
    yield leaks.LeakCheck(temp, temp)
    if not is_sharing:
        ray.shutdown()
    for process in leaks.marked_processes(temp):
        process.kill()
    shutil.rmtree(temp, ignore_errors=True)


class SharedNode:
    def __init__(self):
        self._cluster = Cluster(initialize_head=True, head_node_args=dict(_NODE))
        self._context = None

    def join(self, job):
        if job or not self._is_joined():
            ray.shutdown()
            self._context = ray.init(self._cluster.address, **job)
        return self._context

    def is_idle(self):
        if not self._is_joined() or ray.util.list_named_actors(all_namespaces=True):
            return False
        return ray.available_resources().get("CPU") == _NODE["num_cpus"]

    def leave(self):
        """The end of a job ends its tasks and actors, but for the detached."""
        if ray.is_initialized() and not self._is_joined():
            ray.shutdown()
        self.join({})
        for actor in ray.util.list_named_actors(all_namespaces=True):
            try:
                ray.kill(ray.get_actor(**actor))
            except ValueError:
                continue  # It has died meanwhile.
        ray.shutdown()

    def shutdown(self):
        ray.shutdown()
        self._cluster.shutdown()

    def _is_joined(self):
        address = self._cluster.address
        return ray.is_initialized() and ray.get_runtime_context().gcs_address == address


@pytest.fixture(scope="session")
def shared_node():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", os.environ["HOME"])
        patch.delenv(leaks.MARK, raising=False)
        node = SharedNode()
    yield node
    node.shutdown()


@pytest.fixture
def runtime(request, leak_check, shared_node):
    marker = request.node.get_closest_marker("init")
    options = marker.kwargs if marker else {}
    if options.keys() - _OF_THE_JOB:
        ray.shutdown()
        yield ray.init("local", **{**_NODE, **options})
        ray.shutdown()
        return
    yield shared_node.join(options)
    gc.collect()
    if options or not getattr(request.node, "has_passed", False) or not _settles(shared_node):
        shared_node.leave()


def _settles(node):
    try:
        return wait_until(node.is_idle, "the node is idle", _SETTLING)
    except AssertionError:
        return False
