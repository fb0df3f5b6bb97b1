"""Which tasks run together, what they hold meanwhile, and what is said when one cannot run."""

import ctypes
import os
import signal
import textwrap

import pytest

import localray as ray
from localray.exceptions import ActorUnschedulableError, TaskUnschedulableError
from tests.support import PATIENCE, run_driver, start_driver, wait_until

GIB = 2**30
BURST = 500  # Enough short calls for the runtime to take a function for a short one.
EARLY_EXIT = {"enable_infeasible_task_early_exit": True}


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
def hold(gate):
    gate.pass_through()


@ray.remote
def thread_limit():
    return os.environ.get("OMP_NUM_THREADS")


def wait_for_free(resource, amount):
    wait_until(
        lambda: ray.available_resources().get(resource, 0) == amount, f"{amount} {resource} is free"
    )


def burst(count=BURST):
    return [call.remote(abs, n) for n in range(count)]


@pytest.mark.init(resources={"licence": 3}, _memory=GIB, object_store_memory=100_000_000)
def test_the_cluster_has_what_init_was_given(runtime):
    total = ray.cluster_resources()

    assert (total["CPU"], total["licence"], total["memory"]) == (2, 3, GIB)
    assert total["object_store_memory"] == 100_000_000
    assert {type(amount) for amount in total.values()} == {float}
    assert ray.available_resources().keys() == total.keys()
    assert ray.get(call.remote(lambda: ray.cluster_resources())) == total


def test_nodes_describes_the_one_node(runtime):
    [node] = ray.nodes()

    assert node["Alive"] is True
    assert node["NodeID"] == ray.get_runtime_context().get_node_id()
    assert node["Resources"] == ray.cluster_resources()
    assert node["NodeManagerAddress"] == ray.util.get_node_ip_address()
    assert {"NodeManagerHostname", "NodeManagerPort", "NodeName", "Labels"} <= node.keys()
    for pin in f"node:{node['NodeManagerAddress']}", "node:__internal_head__":
        assert ray.get(call.options(resources={pin: 0.01}).remote(abs, -1), timeout=PATIENCE) == 1


@pytest.mark.init(resources={"licence": 1}, _memory=GIB)
@pytest.mark.parametrize(
    ("options", "room"),
    [
        ({}, 2),
        ({"num_cpus": 2}, 1),
        ({"num_cpus": 1.5}, 1),
        ({"num_cpus": 0.4}, 5),
        ({"resources": {"licence": 1}}, 1),
        ({"num_cpus": 0, "resources": {"licence": 0.3}}, 3),
        ({"memory": 0.6 * GIB}, 1),
    ],
    ids=str,
)
def test_as_many_tasks_run_at_once_as_fit(runtime, gate, options, room):
    refs = [hold.options(**options).remote(gate) for _ in range(room + 1)]

    gate.wait_for_arrivals(room)
    ray.wait(refs, timeout=0.2)  # A chance for one too many to start.

    assert len(gate.arrivals()) == room
    gate.open()
    assert ray.get(refs) == [None] * (room + 1)


@pytest.mark.init(resources={"licence": 1}, _memory=GIB)
def test_available_resources_follow_a_task_exactly(runtime, gate):
    for _ in range(3):  # As floats, three tenths do not add up to 0.3.
        hold.options(num_cpus=0.1, memory=GIB / 4, resources={"licence": 0.1}).remote(gate)
    gate.wait_for_arrivals(3)

    for resource, free in ("CPU", 1.7), ("licence", 0.7), ("memory", GIB / 4):
        wait_for_free(resource, free)
    assert ray.cluster_resources()["CPU"] == 2

    gate.open()
    for resource, free in ("CPU", 2), ("licence", 1), ("memory", GIB):
        wait_for_free(resource, free)


def test_a_task_without_cpus_runs_when_none_is_free(runtime, gate):
    hold.options(num_cpus=2).remote(gate)
    gate.wait_for_arrivals()

    wait_until(lambda: "CPU" not in ray.available_resources(), "used-up CPUs are not listed")
    assert ray.get(call.options(num_cpus=0).remote(abs, -1), timeout=PATIENCE) == 1


@pytest.mark.init(num_cpus=1)
@pytest.mark.parametrize("blocker", ["get", "wait"])
def test_a_blocked_task_lends_its_cpu_and_takes_it_back(runtime, gate, blocker):
    @ray.remote
    def parent():
        getattr(ray, blocker)([call.remote(abs, -1)])
        gate.pass_through()
        return "resumed"

    ref = parent.remote()
    gate.wait_for_arrivals()
    wait_for_free("CPU", 0)
    gate.open()

    assert ray.get(ref) == "resumed"
    wait_for_free("CPU", 1)


@pytest.mark.init(resources={"licence": 1})
def test_a_blocked_task_keeps_its_other_resources(runtime, gate):
    child = hold.options(num_cpus=0.5).remote(gate)
    parent = call.options(resources={"licence": 1}).remote(lambda: gate.arrive() and ray.get(child))
    gate.wait_for_arrivals(2)

    def free():
        available = ray.available_resources()
        return available.get("CPU"), available.get("licence")

    wait_until(lambda: free() == (1.5, None), "the parent has lent its CPU and nothing else")
    gate.open()
    assert ray.get(parent) is None


def test_a_worker_that_dies_while_blocked_returns_its_cpu_once(runtime, new_gate):
    child_gate, parent_gate = new_gate(), new_gate()
    child = hold.options(num_cpus=0.5).remote(child_gate)
    parent = call.options(max_retries=0).remote(lambda: parent_gate.arrive() and ray.get(child))
    child_gate.wait_for_arrivals()
    [pid] = parent_gate.wait_for_arrivals()
    wait_for_free("CPU", 1.5)

    os.kill(pid, signal.SIGKILL)
    ray.wait([parent])
    child_gate.open()

    assert ray.get(child) is None
    wait_for_free("CPU", 2)


@pytest.mark.parametrize("between", [0, 1, 2])
def test_two_slow_calls_overlap_after_a_burst_of_short_ones(runtime, gate, between):
    ray.get(burst())

    refs = [*burst(), call.remote(gate.pass_through), *burst(between)]
    refs.append(call.remote(gate.pass_through))

    assert len(set(gate.wait_for_arrivals(2))) == 2
    gate.open()
    assert ray.get(refs) == [*range(BURST), None, *range(between), None]


@pytest.mark.parametrize("between", [0, 1, 2])
def test_two_slow_calls_overlap_though_they_hold_the_gil(runtime, tmp_path, between):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)

    def meet(mode):
        # Opening a FIFO blocks until the other end is opened, and PyDLL keeps the GIL meanwhile.
        os.close(ctypes.PyDLL(None).open(bytes(fifo), mode))
        return "met"

    ray.get(burst())

    refs = [*burst(), call.remote(meet, os.O_RDONLY), *burst(between)]
    refs.append(call.remote(meet, os.O_WRONLY))

    assert ray.get(refs, timeout=PATIENCE) == [*range(BURST), "met", *range(between), "met"]


def test_short_calls_finish_around_a_slow_one(runtime, gate):
    ray.get(burst())

    before, slow, behind = burst(100), call.remote(gate.pass_through), burst(100)

    assert ray.get(before + behind, timeout=PATIENCE) == [*range(100)] * 2
    assert ray.wait([slow], timeout=0) == ([], [slow])


@pytest.mark.init(num_cpus=1)
def test_calls_of_a_short_function_may_wait_on_later_ones(runtime, gate):
    def wait_for_the_others():
        return ray.get(call.options(num_cpus=0).remote(lambda: len(gate.wait_for_arrivals(5))))

    ray.get(burst())

    # With one CPU, the others can only arrive while the first is blocked.
    refs = [call.remote(wait_for_the_others), *[call.remote(gate.arrive) for _ in range(5)]]

    seen, *places = ray.get(refs, timeout=PATIENCE)
    assert (seen, sorted(places)) == (5, [1, 2, 3, 4, 5])


def test_calls_of_a_short_function_may_wait_on_earlier_ones(runtime):
    ray.get(burst())

    ref = call.remote(abs, 0)
    for _ in range(8):
        ref = call.remote(lambda box: ray.get(box[0]) + 1, [ref])

    assert ray.get(ref, timeout=PATIENCE) == 8


def test_the_number_of_processes_follows_the_depth_of_nesting(runtime):
    child = ray.remote(lambda: os.getpid())

    @ray.remote
    def parent():
        return [os.getpid(), *ray.get([child.remote() for _ in range(10)])]

    pids = [pid for family in ray.get([parent.remote() for _ in range(500)]) for pid in family]

    assert len(pids) == 5500
    assert len(set(pids)) <= 30


def test_a_wide_task_runs_amid_an_endless_stream_of_narrow_ones(runtime, gate):
    def stream():
        while not gate.arrivals():
            ray.get(burst(20))

    streaming = call.options(num_cpus=0).remote(stream)
    wait_until(lambda: ray.available_resources().get("CPU") != 2, "the stream has begun")

    assert ray.get(call.options(num_cpus=2).remote(gate.arrive), timeout=PATIENCE) == 1
    assert ray.get(streaming) is None


def test_omp_num_threads_follows_the_cpus_of_each_task(monkeypatch, request):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    request.getfixturevalue("runtime")

    limits = [ray.get(thread_limit.options(num_cpus=n).remote()) for n in (1, 2, 0.5, 0, 2, 1.5)]

    assert limits == ["1", "2", "1", "1", "2", "1"]


def test_a_worker_never_changes_its_thread_count(monkeypatch, request):
    # Native libraries read the variable once, when they are loaded.
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    request.getfixturevalue("runtime")

    narrow, wide = (
        {ray.get(call.options(num_cpus=n).remote(os.getpid)) for _ in range(5)} for n in (1, 2)
    )

    assert narrow.isdisjoint(wide)


def test_the_users_omp_num_threads_is_respected(tmp_path):
    stdout, _ = run_driver(
        tmp_path,
        """
        import os
        import localray as ray

        ray.init("local", num_cpus=2)
        limit = ray.remote(lambda: os.environ["OMP_NUM_THREADS"])
        own = limit.options(runtime_env={"env_vars": {"OMP_NUM_THREADS": "5"}})
        print(ray.get([limit.remote(), limit.options(num_cpus=2).remote(), own.remote()]))
        """,
        env={"OMP_NUM_THREADS": "7"},
    )

    assert "['7', '7', '5']" in stdout


def test_a_task_that_fits_nowhere_waits_and_holds_up_nobody(runtime):
    stuck = [
        call.options(**needs).remote(abs, 0) for needs in ({"num_cpus": 3}, {"resources": {"x": 1}})
    ]

    assert ray.get(burst(10), timeout=PATIENCE) == list(range(10))
    assert ray.wait(stuck, timeout=0.1) == ([], stuck)


def stderr_until(word, directory, source):
    """Run `source` and keep its driver idle until `word` shows on stderr. Return all of stderr."""
    script = textwrap.dedent(source) + f"select.select([sys.stdin], [], [], {PATIENCE})\n"
    header = "import select, sys\nimport localray as ray\nray.init('local', num_cpus=2)\n"
    with start_driver(directory, header + script) as driver:
        stderr = ""
        while word not in stderr and (line := driver.stderr.readline()):
            stderr += line
        driver.stdin.close()
        stderr += driver.stderr.read()
    assert driver.returncode == 0, stderr
    return stderr


@pytest.mark.parametrize(
    ("needs", "missing"), [("resources={'telescope': 1}", "telescope"), ("num_cpus=64", "CPU")]
)
def test_a_task_that_fits_nowhere_is_reported(tmp_path, needs, missing):
    stderr = stderr_until(
        "observe",
        tmp_path,
        f"""
        @ray.remote({needs})
        def observe():
            pass

        refs = [observe.remote() for _ in range(100)]
        """,
    )

    assert missing in stderr
    assert 1 <= stderr.count("observe") < 10


def test_actors_that_wait_for_cpus_are_told_who_holds_them(tmp_path):
    stderr = stderr_until(
        "Squatter",
        tmp_path,
        """
        @ray.remote(num_cpus=1)
        class Squatter:
            pass

        @ray.remote(num_cpus=1)
        class Latecomer:
            pass

        squatters = [Squatter.remote() for _ in range(2)]
        ray.get([squatter.__ray_ready__.remote() for squatter in squatters])
        latecomers = [Latecomer.remote() for _ in range(8)]
        """,
    )

    assert "Squatter" in stderr
    assert "CPU" in stderr


@pytest.mark.init(_system_config=EARLY_EXIT)
def test_early_exit_fails_a_task_that_fits_nowhere(runtime):
    ref = call.options(resources={"telescope": 1}).remote(abs, 0)

    with pytest.raises(TaskUnschedulableError, match="telescope"):
        ray.get(ref, timeout=PATIENCE)


@pytest.mark.init(_system_config=EARLY_EXIT)
def test_early_exit_fails_an_actor_that_fits_nowhere(runtime):
    @ray.remote(resources={"telescope": 1})
    class Observatory:
        def look(self):
            pass

    observatory = Observatory.remote()

    with pytest.raises(ActorUnschedulableError, match="telescope"):
        ray.get(observatory.look.remote(), timeout=PATIENCE)


@pytest.mark.init(_system_config=EARLY_EXIT)
def test_early_exit_spares_a_task_that_only_has_to_queue(runtime, gate):
    hold.options(num_cpus=2).remote(gate)
    gate.wait_for_arrivals()
    queued = call.remote(abs, -1)

    with pytest.raises(TaskUnschedulableError):
        ray.get(call.options(num_cpus=3).remote(abs, 0), timeout=PATIENCE)
    gate.open()

    assert ray.get(queued) == 1


@pytest.mark.init(resources={"licence": 1})
def test_a_task_that_needs_what_its_submitter_holds_in_a_bundle_raises(runtime):
    group = ray.util.placement_group([{"CPU": 1, "licence": 1}])

    @ray.remote(resources={"licence": 1})
    class Parent:
        def delegate(self):
            return ray.get(ray.remote(resources={"licence": 1})(lambda: 1).remote())

    parent = Parent.options(
        placement_group=group, placement_group_capture_child_tasks=True
    ).remote()

    with pytest.raises(TaskUnschedulableError, match=r"licence.*Add a bundle"):
        ray.get(parent.delegate.remote(), timeout=PATIENCE)
