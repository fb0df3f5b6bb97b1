"""The pytest plugin, as a user's own run of pytest meets it."""

import os
import re
import textwrap
from pathlib import Path

import pytest

from localray.cluster_utils import Cluster
from tests.support import is_running

pytest_plugins = ["pytester"]

CHECKOUT = Path(__file__).resolve().parents[2]
PRELUDE = "import os, subprocess, sys, pytest, localray as ray\n"


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest with the entry point of pyproject.toml, whether or not that is installed."""
    declared = (CHECKOUT / "pyproject.toml").read_text()
    name, module = re.search(r'pytest11\]\n(\w+) = "(.*)"', declared).groups()
    metadata = pytester.path / "site/localray-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: localray\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}\n")
    monkeypatch.setenv("PYTHONPATH", f"{metadata.parent}{os.pathsep}{CHECKOUT}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # The others are slow to load.

    def run(source, *arguments, prelude=PRELUDE):
        if source:
            pytester.makepyfile(test_user=prelude + textwrap.dedent(source))
        options = ("-p", name, "-p", "no:cacheprovider", "--strict-markers")
        return pytester.runpytest_subprocess(*options, *arguments, timeout=100)

    return run


def test_the_plugin_imports_no_runtime_and_ignores_tests_that_do_not_use_it(run):
    result = run(
        """
        def test_imports():
            assert "localray.testing.plugin" in sys.modules
            assert not {"localray.protocol", "msgspec", "psutil"} & set(sys.modules)

        def test_fails_with_a_runtime_left_running():
            ray.init("local", num_cpus=1)
            assert False
        """
    )

    result.assert_outcomes(passed=1, failed=1)
    result.stdout.no_fnmatch_line("*localray status*")


def test_markers_and_parameters_shape_the_runtime_and_the_cluster(run):
    result = run(
        """
        pytestmark = pytest.mark.localray(resources={"module": 1})

        def cpus():
            return [node["Resources"].get("CPU", 0) for node in ray.nodes()]

        def test_runtime(localray_runtime):
            assert cpus() == [2]
            assert localray_runtime["node_id"] == ray.nodes()[0]["NodeID"]

        @pytest.mark.localray(num_cpus=3, num_gpus=1)
        @pytest.mark.parametrize("localray_runtime", [{"num_cpus": 4}], indirect=True)
        def test_precedence(localray_runtime):
            assert {"CPU": 4, "GPU": 1, "module": 1}.items() <= ray.cluster_resources().items()

        def test_cluster(localray_cluster):
            assert cpus() == [1, 1, 1]

        @pytest.mark.localray(num_cpus=2, nodes=[{"num_cpus": 0}, {}])
        def test_unlike_nodes(localray_cluster):
            assert cpus() == [0, 2]
        """
    )

    result.assert_outcomes(passed=4)


def test_a_bad_shape_is_an_error_of_its_test_alone(run):
    result = run(
        """
        @pytest.mark.localray(nodes=3)
        def test_a(localray_cluster): ...

        @pytest.mark.localray(nodes=[{}, {"num_cpu": 1}])
        def test_b(localray_cluster): ...

        @pytest.mark.localray(4)
        def test_c(localray_runtime): ...

        def test_d(localray_runtime, ray_start_regular): ...

        def test_e(localray_runtime):
            assert ray.is_initialized()
        """
    )

    result.assert_outcomes(passed=1, errors=4)
    result.stdout.fnmatch_lines(
        ["E*use num_nodes*", "E*'num_cpu'*", "E*only keywords*", "*has a runtime already*"]
    )


def test_a_suite_for_ray_runs_with_the_alias_and_its_own_fixtures_win(run, pytester):
    pytester.makeconftest("import ray")
    pytester.makepyfile(
        test_own="""
        import pytest, ray

        @pytest.fixture
        def ray_start_regular():
            return "mine"

        def test_own(ray_start_regular):
            assert ray_start_regular == "mine" and not ray.is_initialized()
        """,
        test_shared="""
        import ray

        addresses = []

        def test_first(ray_start_regular_shared):
            addresses.append(ray_start_regular_shared["address"])

        def test_second(ray_start_regular_shared):
            assert addresses == [ray.get_runtime_context().gcs_address]
        """,
    )
    result = run(
        """
        def test_regular(ray_start_regular):
            assert ray.get(ray.remote(lambda: __import__("ray").__name__).remote()) == "localray"
            assert ray.cluster_resources()["CPU"] == 1
            assert ray.get_runtime_context().namespace == "default_test_namespace"

        def test_empty_cluster(ray_start_cluster):
            assert not ray.is_initialized()
            ray_start_cluster.add_node(num_cpus=3)
            ray.init(ray_start_cluster.address)
            assert ray.cluster_resources()["CPU"] == 3

        def test_head(ray_start_cluster_head):
            assert [node["NodeID"] for node in ray.nodes()] == [
                ray_start_cluster_head.head_node.node_id
            ]

        @pytest.mark.parametrize(
            "ray_start_cluster", [{"num_nodes": 2, "do_init": False}], indirect=True
        )
        def test_unconnected(ray_start_cluster):
            assert len(ray_start_cluster.list_all_nodes()) == 2 and not ray.is_initialized()

        clusters = []

        def test_own_cluster(shutdown_only):
            clusters.append(ray.cluster_utils.Cluster(initialize_head=True, connect=True))

        def test_afterwards():
            assert clusters[0].address is None and not ray.is_initialized()
        """,
        "--localray-alias",
        prelude="import pytest, ray\n",
    )

    result.assert_outcomes(passed=9)


def test_a_suite_on_the_real_ray_is_warned_only_if_it_also_starts_localray(run, pytester):
    (pytester.path / "site/ray").mkdir()
    (pytester.path / "site/ray/__init__.py").write_text("import ray._raylet")
    (pytester.path / "site/ray/_raylet.py").touch()
    result = run(
        """
        def test_on_ray_alone():
            assert ray.__name__ == "ray"

        def test_mixed(ray_start_regular): ...
        """,
        "-Werror::RuntimeWarning",
        prelude="import ray\n",
    )

    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*ERROR at setup of test_mixed*", "E*both localray and the real*"])


def test_a_failure_shows_the_logs_and_what_was_pending_even_with_a_frozen_node(run):
    result = run(
        """
        @ray.remote
        def train():
            print("written", "by a worker")

        @pytest.mark.localray(num_nodes=2)
        def test_stuck(localray_cluster):
            ray.get(train.remote())
            localray_cluster.list_all_nodes()[1].freeze()
            ray.get(train.options(num_gpus=1).remote(), timeout=0.3)
        """
    )

    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "*- localray status -*",
            "  *task train needs*GPU*no node can hold it*",
            "*- localray workers.log -*",
            "*written by a worker",
        ]
    )


def test_a_leak_fails_the_test_that_caused_it_and_is_ended(run, pytester):
    result = run(
        """
        def test_leaves_a_process(localray_runtime):
            @ray.remote
            def daemon():
                return subprocess.Popen(["sleep", "100"], start_new_session=True).pid

            with open("pid", "w") as file:
                file.write(str(ray.get(daemon.remote())))

        def test_leaves_a_cluster(localray_runtime):
            ray.cluster_utils.Cluster(initialize_head=True)

        def test_is_clean(localray_runtime): ...
        """
    )

    result.assert_outcomes(passed=3, errors=2)
    pid = int((pytester.path / "pid").read_text())
    result.stdout.fnmatch_lines(
        [
            "*teardown of test_leaves_a_process*",
            f"*process {pid}: sleep 100",
            "*teardown of test_leaves_a_cluster*",
            "*the cluster at 127.0.0.1:*",
        ]
    )
    assert not is_running(pid)


def test_parallel_tests_meet_neither_each_other_nor_a_cluster_outside(run, monkeypatch):
    with Cluster(initialize_head=True) as outside:
        monkeypatch.setenv("RAY_ADDRESS", outside.address)
        result = run(
            """
            @pytest.mark.parametrize("cpus", [2, 3, 4, 5])
            def test_alone(shutdown_only, cpus):
                with pytest.raises(ConnectionError):
                    ray.init("auto")
                ray.init(num_cpus=cpus)
                assert ray.cluster_resources()["CPU"] == cpus
            """,
            *("-p", "xdist", "-n", "2", "--localray-alias"),
        )

        result.assert_outcomes(passed=4)
        assert outside.remaining_processes_alive()


def test_the_tests_in_the_examples_and_the_manual_pass(run, pytester):
    for example in CHECKOUT.glob("examples/*count_primes.py"):
        (pytester.path / example.name).write_text(example.read_text())
    blocks = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/testing.md").read_text(), re.S)
    pytester.makepyfile(**{f"test_manual_{i}": block for i, block in enumerate(blocks)})

    run(None).assert_outcomes(passed=9)


def test_each_test_serves_on_a_port_of_its_own_under_xdist(run):
    result = run(
        """
        from urllib.request import ProxyHandler, build_opener
        from localray import serve

        @pytest.mark.localray(http_options={"max_body_bytes": 10})
        @pytest.mark.parametrize("word", ["a", "b"])
        def test_serving(localray_serve, word):
            served = localray_serve(serve.deployment(name="say")(lambda *_: word).bind())
            fetch = build_opener(ProxyHandler({})).open

            assert fetch(served.url).read().decode() == served.handle.remote().result() == word
            with pytest.raises(OSError, match="413"):
                fetch(served.url, bytes(11))
        """,
        *("-p", "xdist", "-n", "2"),
    )

    result.assert_outcomes(passed=2)
