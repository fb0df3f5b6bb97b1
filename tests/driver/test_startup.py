"""Starting a runtime, wherever that happens, and joining one that runs."""

import contextlib
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import textwrap
import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import pytest

import localray as ray
from localray.core import system
from localray.exceptions import ActorDiedError, RaySystemError, RuntimeEnvSetupError
from localray.util import explain
from tests import leaks
from tests.support import PATIENCE, run_driver, start_driver, wait_for_exit, wait_until

CHECKOUT = str(Path(__file__).parents[2])


@ray.remote
def echo(value):
    return value


def run_at_start(directory, source):
    """A PYTHONPATH with which every new interpreter runs `source` first."""
    (directory / "sitecustomize.py").write_text(source)
    return str(directory)


def test_the_context_is_a_mapping(runtime):
    assert isinstance(runtime, Mapping)
    assert dict(runtime) == runtime.address_info
    assert runtime["address"] == ray.get_runtime_context().gcs_address
    assert runtime["node_id"] == ray.nodes()[0]["NodeID"]


def test_leaving_the_context_shuts_down_even_on_an_error():
    with pytest.raises(ZeroDivisionError), ray.init(num_cpus=1):
        1 / ray.get(echo.remote(0))

    assert not ray.is_initialized()


def test_init_twice_is_refused_unless_told_to_ignore_it(runtime):
    with pytest.raises(RuntimeError, match="ignore_reinit_error"):
        ray.init()

    assert ray.init(ignore_reinit_error=True)["address"] == runtime["address"]


def test_no_process_opens_a_network_socket(runtime, leak_check):
    ray.get(echo.remote(np.ones(2**18)))

    for process in [psutil.Process(), *leaks.marked_processes(leak_check.mark)]:
        list_sockets = getattr(process, "net_connections", None) or process.connections
        assert {found.family for found in list_sockets("all")} == {socket.AF_UNIX}


@pytest.mark.init(num_cpus=192)
def test_workers_start_on_demand_with_few_threads(runtime, leak_check):
    assert len(leaks.marked_processes(leak_check.mark)) <= 4

    assert ray.get(ray.remote(lambda: threading.active_count()).remote()) <= 3
    assert len(leaks.marked_processes(leak_check.mark)) <= 5


LIMITED_DRIVER = """
    import os, resource, sys, time
    import numpy as np
    import localray as ray

    @ray.remote
    def work(index):
        time.sleep(0.02)
        print("finished", index)
        return os.getpid()

    resource.setrlimit(resource.RLIMIT_NPROC, (int(sys.argv[1]),) * 2)
    ray.init(num_cpus=192, object_store_memory=2**22)
    refs = [work.remote(index) for index in range(60)]
    assert 1 < len(set(ray.get(refs))) < int(sys.argv[1])
    spilled = [ray.put(np.full(2**17, index)) for index in range(8)]
    assert [ray.get(ref)[0] for ref in spilled] == list(range(8))
"""


def as_spare_user(user):
    """Root is exempt from process limits. This user may still read a Python in root's home."""
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    command = ["setpriv", f"--reuid={user}", *reading]
    if not shutil.which("setpriv") or subprocess.call([*command, "true"]):
        pytest.skip("needs root and setpriv, to become a user who has no other process")
    return command


@pytest.mark.parametrize("limit", [15, 16])  # What fails may be a fork or a thread.
def test_many_cpus_and_a_low_process_limit_still_run_every_task(leak_check, limit):
    user = 1_000_000 + 20 * os.getpid() + limit
    command = [*as_spare_user(user), sys.executable, "-c", textwrap.dedent(LIMITED_DRIVER)]
    os.chown(leak_check.temp, user, -1)

    finished = subprocess.run(
        [*command, str(limit)],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )

    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("finished") == 60
    assert "Traceback" not in finished.stderr


def test_a_child_that_crashes_fails_init_with_its_stderr(tmp_path, monkeypatch):
    crash = "import os; os.write(2, b'libfoo is missing'); os._exit(3)"
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", run_at_start(tmp_path, crash))
        with pytest.raises(RaySystemError, match="libfoo is missing"):
            ray.init()

    assert not ray.is_initialized()
    assert ray.get(echo.remote(1)) == 1


def test_a_child_that_stalls_fails_init_in_bounded_time(tmp_path, monkeypatch):
    stall = "import os, time; os.write(2, b'waiting for a mount'); time.sleep(1000)"
    monkeypatch.setenv("PYTHONPATH", run_at_start(tmp_path, stall))

    with pytest.raises(RaySystemError, match=r"(?s)did not answer.*waiting for a mount"):
        ray.init(_system_config={"raylet_start_wait_time_s": 1})


def test_workers_that_die_at_launch_fail_the_task_and_are_not_respawned(runtime, tmp_path):
    launches = tmp_path / "launches"
    crash = f"import os; open({str(launches)!r}, 'ab', 0).write(b'x'); os.write(2, b'bad wheel')"
    variables = {"PYTHONPATH": run_at_start(tmp_path, f"{crash}; os._exit(1)")}

    with pytest.raises(RuntimeEnvSetupError, match="bad wheel"):
        ray.get(echo.options(runtime_env={"env_vars": variables}).remote(1), timeout=PATIENCE)

    assert ray.get(echo.remote(1)) == 1
    assert len(launches.read_bytes()) <= 5


def test_a_nested_task_says_why_it_has_no_worker_and_runs_once_one_starts(runtime, tmp_path):
    full = tmp_path / "full"
    crash = f"""
        import os

        def crash():
            if os.path.exists({str(full)!r}):
                os.write(2, b"no room for a process")
                os._exit(1)

        crash()
        os.register_at_fork(after_in_child=crash)
        """

    @ray.remote(
        runtime_env={"env_vars": {"PYTHONPATH": run_at_start(tmp_path, textwrap.dedent(crash))}}
    )
    def parent():
        full.touch()
        return ray.get(echo.remote(1))

    result = parent.remote()
    wait_until(lambda: "no room for a process" in explain(result), "the cause is told")
    full.unlink()

    assert ray.get(result, timeout=PATIENCE) == 1


def fake_system(root, cgroup, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": cgroup, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return str(root)


def quota_v1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 192),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "50000000 100000"}, 192),
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/as/the/host/sees/it", {"cpu.max": "400000 100000"}, 4),
        ("5:memory:/other\n4:cpu,cpuacct:/job", quota_v1("job", 200_000), 2),
        ("4:cpu,cpuacct:/job", quota_v1("job", -1), 192),
        ("", {}, 192),
    ],
)
def test_cpus_are_bounded_by_the_cgroup(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(192)))

    assert system.usable_cpus(fake_system(tmp_path, cgroup, files)) == expected


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/job/step", {"job/memory.max": 2**28, "job/step/memory.max": "max"}, 2**28),
        ("5:memory:/job", {"memory/job/memory.limit_in_bytes": 2**27}, 2**27),
        ("5:memory:/job", {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_memory_is_bounded_by_the_cgroup(tmp_path, cgroup, files, expected):
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    assert system.usable_memory(fake_system(tmp_path, cgroup, files)) == (expected or machine)


def test_cpus_are_bounded_by_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        ray.init()
    finally:
        os.sched_setaffinity(0, allowed)

    assert ray.cluster_resources()["CPU"] == 1


def test_a_very_long_temp_directory_still_gets_the_spill_files(tmp_path, monkeypatch):
    temp = tmp_path / ("long" * 50)
    temp.mkdir()
    monkeypatch.setenv("RAY_TMPDIR", str(temp))

    with ray.init(object_store_memory=2**20):
        ref = ray.put(np.ones(2**18))
        assert ray.get(echo.remote(ref)).sum() == 2**18
        assert any(path.is_file() for path in temp.rglob("*"))

    assert not list(temp.iterdir())


def test_temp_dir_keeps_the_logs_and_nothing_else(tmp_path):
    temp = tmp_path / ("long" * 50)
    with ray.init(_temp_dir=temp, object_store_memory=2**20, log_to_driver=False):
        ray.get(ray.remote(lambda _: print("for the record")).remote(np.ones(2**18)))

    files = [path for path in temp.rglob("*") if not path.is_dir()]
    assert {path.suffix for path in files} == {".log"}
    assert any("for the record" in path.read_text() for path in files)


def test_drivers_that_start_together_each_get_a_private_runtime(tmp_path, leak_check):
    source = """
        import localray as ray

        print(ray.init(num_cpus=1)["address"], ray.get_runtime_context().get_job_id(), flush=True)
        input()
        assert ray.get(ray.remote(lambda: 1).remote()) == 1
    """
    with contextlib.ExitStack() as stack:
        drivers = [
            stack.enter_context(start_driver(tempfile.mkdtemp(dir=tmp_path), source))
            for _ in range(8)
        ]
        addresses, jobs = zip(*(d.stdout.readline().split() for d in drivers), strict=True)
        modes = {stat.S_IMODE(path.stat().st_mode) for path in leak_check.temp.iterdir()}
        errors = [driver.communicate("\n", PATIENCE)[1] for driver in drivers]

    assert len(set(addresses)) == 8
    assert len(set(jobs)) == 1, "each is the first job of its runtime"
    assert modes == {0o700}
    assert errors == [""] * 8


def test_a_driver_with_no_standard_streams_can_start(tmp_path):
    source = """
        import os
        import localray as ray

        os.closerange(0, 3)
        ray.init(_system_config={"raylet_start_wait_time_s": 10})
        ray.get(ray.remote(lambda: print("to nobody")).remote())
        os._exit(ray.get(ray.remote(lambda: 7).remote()))
    """
    run_driver(tmp_path, source, returncode=7)


def test_a_driver_in_a_deleted_directory_can_start(tmp_path):
    source = """
        import os, sys
        import localray as ray

        sys.path.insert(0, "")  # As in a REPL.
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        print(ray.get(ray.remote(lambda: 7).remote()))
    """
    assert run_driver(tmp_path, source)[0] == "7\n"


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_second_driver_joins_as_a_job_of_its_own(runtime, tmp_path, by_variable):
    address = runtime["address"]
    source = f"""
        import localray as ray

        ray.init({None if by_variable else address!r})
        job = ray.get(ray.remote(lambda: ray.get_runtime_context().get_job_id()).remote())
        print(job, ray.get_runtime_context().get_node_id())
    """
    stdout, _ = run_driver(tmp_path, source, env={"RAY_ADDRESS": address} if by_variable else {})

    job, node = stdout.split()
    assert node == runtime["node_id"]
    assert job != ray.get_runtime_context().get_job_id()
    assert ray.get(echo.remote(1)) == 1


@pytest.mark.parametrize("killed", [False, True])
def test_only_detached_actors_outlive_their_driver(runtime, tmp_path, gate, killed):
    source = f"""
        import os, pickle, sys
        import localray as ray

        gate = pickle.loads({ray.cloudpickle.dumps(gate)!r})

        @ray.remote
        class Keeper:
            def double(self, value):
                return ray.get(ray.remote(lambda: 2 * value).remote())

            def arrive(self):
                gate.arrive()

        @ray.remote
        def spin(depth):
            child = depth and spin.remote(depth - 1)
            gate.arrive()
            while True:
                pass

        ray.init({runtime["address"]!r}, namespace="shared")
        ray.get(Keeper.options(name="kept", lifetime="detached").remote().double.remote(0))
        owned = Keeper.options(name="owned").remote()
        refs = [owned.arrive.remote(), spin.remote(1), spin.remote(0)]
        input()
    """
    with start_driver(tmp_path, source, env={"PYTHONPATH": CHECKOUT}) as driver:
        pids = gate.wait_for_arrivals(3)
        owned = ray.get_actor("owned", namespace="shared")
        if killed:
            driver.kill()
        driver.communicate("\n", PATIENCE)

    for pid in pids:
        wait_for_exit(pid)
    with pytest.raises(ActorDiedError):
        ray.get(owned.double.remote(1), timeout=PATIENCE)
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "its CPUs are free")
    kept = ray.get_actor("kept", namespace="shared")
    assert ray.get(kept.double.remote(21), timeout=PATIENCE) == 42


def test_joining_a_runtime_that_has_ended_is_an_error():
    with ray.init() as context:
        address = context["address"]

    with pytest.raises(ConnectionError, match=address):
        ray.init(address)


def test_the_portable_fallbacks_run_a_whole_program(tmp_path):
    source = """
        import os, time
        import numpy as np
        import localray as ray
        from localray.core import system

        @ray.remote
        def total(array, depth):
            assert not system.LINUX
            return ray.get(total.remote(array, depth - 1)) if depth else array.sum()

        @ray.remote(max_restarts=1, max_task_retries=1)
        class Phoenix:
            async def survive(self):
                if not os.path.exists("died"):
                    os.mkdir("died")
                    os._exit(1)
                print("risen")

        ray.init(num_cpus=2, object_store_memory=2**22)
        arrays = [ray.put(np.full(2**17, index)) for index in range(8)]  # Twice the store.
        sums = ray.get([total.remote(array, 1) for array in arrays[:2]])
        assert sums == [0, 2**17]
        assert [ray.get(array)[-1] for array in arrays] == list(range(8))
        ray.get(Phoenix.remote().survive.remote())
        ray.cancel(sleeper := ray.remote(lambda: time.sleep(1000)).remote())
        try:
            ray.get(sleeper)
        except ray.exceptions.TaskCancelledError:
            print("cancelled")
    """
    stdout, stderr = run_driver(tmp_path, source, env={"LOCALRAY_PORTABLE": "1"})

    assert "risen" in stdout
    assert "cancelled" in stdout
    assert not stderr
