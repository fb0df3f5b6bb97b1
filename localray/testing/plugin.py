"""The pytest plugin. Every run of pytest loads it, so only its fixtures import the runtime."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pytest

from localray.core import additions, real_ray

if TYPE_CHECKING:
    from localray.driver.context import RayContext
    from localray.testing.runtimes import FixtureCluster
    from localray.testing.sandbox import Sandbox
    from localray.testing.serving import Server

_RAY_DEFAULTS = {"num_cpus": 1, "namespace": "default_test_namespace"}

_open: Sandbox | None = None  # One at a time, since it sets this process's environment.


# Hooks


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("localray")
    group.addoption(
        "--localray-alias",
        action="store_true",
        help="make `import ray` give localray, in the tests and in the processes that they start",
    )
    group.addoption(
        "--localray-portability",
        action="store_true",
        help="warn when a test leans on something that Ray lacks",
    )
    group.addoption(
        "--localray-local-mode",
        action="store_true",
        help="make local_mode=True the default of init(), so that mocks and debuggers see tasks",
    )


@pytest.hookimpl(tryfirst=True)  # A conftest.py may import ray.
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.localray_alias:
        from localray import compat

        try:
            compat.install()
        except RuntimeError as error:
            raise pytest.UsageError(f"--localray-alias: {error}") from None


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("localray_local_mode"):
        patch = pytest.MonkeyPatch()
        patch.setenv("LOCALRAY_LOCAL_MODE", "1")
        config.add_cleanup(patch.undo)
    config.addinivalue_line(
        "markers", "localray(**options): the shape of the runtime or cluster that a fixture starts"
    )
    if not real_ray.is_engine() and (config.option.localray_portability or additions.is_checking()):
        from localray.testing.portability import PortabilityCheck

        config.pluginmanager.register(PortabilityCheck())


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, None]:
    report: pytest.TestReport = (yield).get_result()
    if report.failed and _open:
        report.sections.extend(_open.describe())


# Fixtures


@pytest.fixture
def localray_runtime(request: pytest.FixtureRequest) -> Iterator[RayContext]:
    """A fresh runtime with two CPUs. Its options are arguments of init()."""
    yield from _runtime(request, {"num_cpus": 2})


@pytest.fixture
def localray_cluster(request: pytest.FixtureRequest) -> Iterator[FixtureCluster]:
    """A fresh, connected cluster of three one-CPU nodes. `num_nodes` or `nodes` reshapes it."""
    yield from _cluster(request, {}, num_nodes=3)


@pytest.fixture
def localray_serve(request: pytest.FixtureRequest) -> Iterator[Server]:
    """Serve on a free port, in a fresh runtime with eight CPUs. Call it as you would serve.run."""
    from localray.testing.runtimes import start_runtime
    from localray.testing.serving import Server

    options = {"num_cpus": 8, **_options(request)}  # Each replica reserves one by default.
    http_options = options.pop("http_options", {})
    _check_not_connected(request)
    with _sandbox() as sandbox:
        start_runtime(sandbox.path, options)
        yield Server(http_options)


@pytest.fixture
def ray_start_regular(request: pytest.FixtureRequest) -> Iterator[RayContext]:
    """A fresh runtime with one CPU."""
    yield from _runtime(request, _RAY_DEFAULTS)


@pytest.fixture(scope="module")
def ray_start_regular_shared(request: pytest.FixtureRequest) -> Iterator[RayContext]:
    """A runtime with one CPU, for all tests of a module."""
    yield from _runtime(request, _RAY_DEFAULTS)


@pytest.fixture
def ray_start_cluster(request: pytest.FixtureRequest) -> Iterator[FixtureCluster]:
    """A cluster with no node yet."""
    yield from _cluster(request, _RAY_DEFAULTS, num_nodes=0)


@pytest.fixture
def ray_start_cluster_head(request: pytest.FixtureRequest) -> Iterator[FixtureCluster]:
    """A connected cluster of one node."""
    yield from _cluster(request, _RAY_DEFAULTS, num_nodes=1)


@pytest.fixture
def shutdown_only() -> Iterator[None]:
    """Starts nothing, and afterwards shuts down the runtime and clusters that the test started."""
    with _sandbox() as sandbox:
        yield
        sandbox.stop_clusters()


def _runtime(request: pytest.FixtureRequest, defaults: Mapping[str, Any]) -> Iterator[RayContext]:
    from localray.testing.runtimes import start_runtime

    _check_not_connected(request)
    with _sandbox() as sandbox:
        yield start_runtime(sandbox.path, {**defaults, **_options(request)})


def _cluster(
    request: pytest.FixtureRequest, defaults: Mapping[str, Any], num_nodes: int
) -> Iterator[FixtureCluster]:
    from localray.testing.runtimes import FixtureCluster
    from localray.testing.shapes import start_nodes

    options = {**defaults, **_options(request)}
    if "nodes" not in options:
        options.setdefault("num_nodes", num_nodes)
    _check_not_connected(request)
    with _sandbox() as sandbox:
        cluster = FixtureCluster(sandbox.path)
        try:
            start_nodes(cluster, **options)
            yield cluster
        finally:
            cluster.shutdown()


def _options(request: pytest.FixtureRequest) -> dict[str, Any]:
    """An indirect parameter outranks the test's marker, and that its class's and module's."""
    options: dict[str, Any] = {}
    for marker in request.node.iter_markers("localray"):  # The nearest comes first.
        if marker.args:
            raise TypeError("pytest.mark.localray takes only keywords, such as num_cpus=4.")
        options = {**marker.kwargs, **options}
    parameter = getattr(request, "param", {})
    if not isinstance(parameter, Mapping):
        raise TypeError(
            f"The parameter of {request.fixturename} must be a dict, such as {{'num_cpus': 4}}, "
            f"but got {parameter!r}."
        )
    return {**options, **parameter}


def _check_not_connected(request: pytest.FixtureRequest) -> None:
    from localray import is_initialized

    if is_initialized():
        pytest.fail(
            f"{request.fixturename} cannot start, because this process has a runtime already. "
            "Another fixture has started it, or an earlier test which did not call shutdown().",
            pytrace=False,
        )


@contextmanager
def _sandbox() -> Iterator[Sandbox]:
    from localray import shutdown
    from localray.testing.sandbox import Sandbox

    global _open
    if _open:  # A test has two of our fixtures. The outer one sees to the leaks of both.
        yield _open
        shutdown()
        return
    sandbox = Sandbox()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        for name, value in sandbox.environment.items():
            patch.setenv(name, value)
        _open = sandbox
        try:
            yield sandbox
        finally:
            _open = None
            leaks = sandbox.close()
    if leaks:
        listing = "".join(f"\n  {leak}" for leak in leaks)
        pytest.fail(f"Left running by this test, and now ended:{listing}", pytrace=False)
