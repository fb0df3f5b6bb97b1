"""The hand-off to the real Ray. Only the differential suite collects this file."""

import importlib
import os
import subprocess
import sys

import msgspec
import pytest

import localray as ray
from localray.core import additions, config
from tests import test_whole_product
from tests.testing.test_plugin import run  # noqa: F401

pytest_plugins = ["pytester"]


@pytest.mark.timeout(630)
def test_the_first_program_of_the_readme_runs_on_ray(tmp_path):
    with test_whole_product.start(tmp_path) as program:
        assert "Started a local Ray instance" in test_whole_product.finish(program, patience=590)


def test_a_worker_of_a_cluster_that_lacks_the_variable_gets_ray(monkeypatch):
    monkeypatch.delenv("LOCALRAY_ENGINE")
    ray.init("local", num_cpus=1, include_dashboard=False)

    @ray.remote
    def names():
        had_variable = "LOCALRAY_ENGINE" in os.environ
        import localray.util.queue

        child = [sys.executable, "-c", "import localray; print(localray.__name__, end='')"]
        return had_variable, localray.util.queue.__name__, subprocess.check_output(child, text=True)

    assert ray.get(names.remote()) == (False, "ray.util.queue", "ray")


@pytest.mark.parametrize("option", [{"timeout": 1}, {"writable_args": True}])
def test_an_option_of_localray_is_refused(option):
    with pytest.raises(ValueError) as error:
        ray.remote(**option)(lambda: None)

    assert f"Invalid option keyword {next(iter(option))}" in str(error.value)


def test_local_mode_is_refused():
    with pytest.raises(RuntimeError) as error:
        ray.init("local", local_mode=True)

    assert "local_mode" in str(error.value)


def test_ray_knows_every_setting_that_is_not_listed_as_an_addition():
    settings = msgspec.structs.asdict(config.Config())
    for name in additions.SETTINGS:
        del settings[name]

    ray.init("local", num_cpus=1, include_dashboard=False, _system_config=settings)

    assert ray.get(ray.remote(lambda: 1).remote()) == 1


def test_no_name_of_ray_is_taken_for_an_addition():
    for addition in (*additions.PORTABLE, *additions.LOCAL_ONLY):
        if addition.startswith("util."):
            assert addition.removeprefix("util.") not in vars(importlib.import_module("ray.util"))


def test_the_progress_bar_works(runtime, capsys):
    refs = [ray.put(n) for n in range(3)]

    assert ray.util.progress(refs) == refs
    assert "3/3" in capsys.readouterr().err


def test_the_executor_works(runtime):
    with ray.util.Executor() as executor:
        assert list(executor.map(abs, [-1, -2])) == [1, 2]
        assert executor.submit(os.getpid).result() != os.getpid()
        assert isinstance(executor.submit(int, "x").exception(), ValueError)


@pytest.mark.parametrize("test", ["test_runtime", "test_cluster", "test_leaves_a_cluster"])
def test_the_fixtures_start_ray(run, monkeypatch, test):  # noqa: F811
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")  # The fixtures see to that themselves.
    result = run(
        """
        import psutil
        from localray.cluster_utils import Cluster
        from localray.testing import Gate, kill_worker

        @pytest.mark.localray(num_cpus=3)
        def test_runtime(localray_runtime):
            assert ray.__name__ == "ray" and ray.cluster_resources()["CPU"] == 3
            assert localray_runtime["node_ip_address"] == "127.0.0.1"
            gate = Gate()
            ref = ray.remote(lambda: gate.pass_through()).remote()
            gate.wait_for_arrivals()
            with pytest.raises(NotImplementedError, match="Ray lacks testing.kill_worker"):
                kill_worker(ref)
            assert not ray.wait([ref], timeout=0)[0]
            gate.open()
            ray.get(ref)

        @pytest.mark.localray(num_nodes=2)
        def test_cluster(localray_cluster):
            assert ray.cluster_resources()["CPU"] == 2
            with pytest.raises(NotImplementedError, match="Ray lacks Node.freeze"):
                localray_cluster.head_node.freeze()

        def test_leaves_a_cluster(shutdown_only):
            Cluster(initialize_head=True, connect=True)

        def test_afterwards():
            assert not ray.is_initialized()
            assert "raylet" not in [child.name() for child in psutil.Process().children()]
        """,
        *("--localray-alias", "-k", f"{test} or test_afterwards"),
    )

    result.assert_outcomes(passed=2)
