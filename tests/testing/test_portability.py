"""The check that warns of what would fail on Ray."""

import pytest

from tests.support import run_driver
from tests.testing.test_plugin import run  # noqa: F401

pytest_plugins = ["pytester"]

OUTLIVED = "read after the process that created it had ended"
PROGRAM = """
    import os
    import localray as ray
    from localray.testing import wait_until
    from localray.util.state import list_workers

    @ray.remote
    class Maker:
        def make(self):
            return [ray.put(1), ray.put(2)], os.getpid()

    def wait_until_ended(pid):
        wait_until(lambda: not any(w.pid == pid and w.is_alive for w in list_workers()))

    def outlive():
        maker = Maker.remote()
        refs, pid = ray.get(maker.make.remote())
        ray.kill(maker)
        wait_until_ended(pid)
        assert ray.get(refs) == [1, 2]

    def be_portable():
        maker = Maker.remote()
        refs, pid = ray.get(maker.make.remote())
        assert ray.get(refs[0]) == 1
        ray.kill(maker)
        wait_until_ended(pid)

        # On Ray, a worker that is due to retire stays for the sake of its objects.
        ref, pid = ray.get(ray.remote(max_calls=1)(lambda: (ray.put(3), os.getpid())).remote())
        wait_until_ended(pid)
        assert ray.get(ref) == 3
"""
LEANING = f"""{PROGRAM}
    outlive()
    for _ in range(2):
        ray.util.renew_workers()  # The culprit.
    ray.get(ray.remote(lambda: ray.util.renew_workers()).remote())
"""
ON = {"LOCALRAY_CHECK_PORTABILITY": "1"}


def test_each_finding_is_reported_once_wherever_it_arises(tmp_path):
    _, stderr = run_driver(tmp_path, LEANING, env=ON)

    assert stderr.count("PortabilityWarning") == 3
    assert OUTLIVED in stderr
    assert "In a task or an actor: Ray lacks util.renew_workers" in stderr
    assert "# The culprit." in stderr


def test_an_option_that_ray_lacks_is_reported_where_it_is_given(tmp_path):
    source = "import localray\nlocalray.remote(timeout=1, num_cpus=1)(lambda: None)"

    _, stderr = run_driver(tmp_path, source, env=ON)

    assert stderr.count("Ray lacks") == 1
    assert "driver.py:2: PortabilityWarning: Ray lacks the option timeout" in stderr


def test_the_check_is_off_by_default(tmp_path):
    assert run_driver(tmp_path, LEANING) == ("", "")


def test_a_portable_program_gets_no_warning(tmp_path):
    assert run_driver(tmp_path, f"{PROGRAM}\n    be_portable()", env=ON) == ("", "")


def test_under_pytest_a_finding_can_fail_the_test_that_caused_it(run):  # noqa: F811
    result = run(
        f"""{PROGRAM}
    def test_outlives(localray_runtime):
        outlive()

    def test_is_portable(localray_runtime):
        be_portable()

    def test_kills_a_node(localray_cluster):
        localray_cluster.list_all_nodes()[1].kill()

    def test_removes_a_node(localray_cluster):
        localray_cluster.remove_node(localray_cluster.list_all_nodes()[1])
        """,
        *("--localray-portability", "-Werror::localray.testing.PortabilityWarning"),
    )

    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["FAILED*test_outlives*", "FAILED*test_kills_a_node*"])
    result.stdout.fnmatch_lines([f"*{OUTLIVED}*", "*Ray lacks Node.kill*"])


@pytest.mark.parametrize("start", ["ray.init({})", "Cluster().add_node({})"])
def test_a_setting_that_would_keep_ray_from_starting_is_reported(tmp_path, start):
    call = start.format("_system_config={'max_running_jobs': 2, 'worker_niceness': 0}")
    source = f"import localray as ray; from localray.cluster_utils import Cluster; {call}"

    _, stderr = run_driver(tmp_path, source, env=ON)

    assert stderr.count("Ray lacks") == 1 and "the setting max_running_jobs" in stderr
