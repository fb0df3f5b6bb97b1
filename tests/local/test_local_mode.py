"""`local_mode`: the whole runtime as threads of the caller."""

import asyncio
import multiprocessing.resource_tracker
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from unittest import mock

import numpy as np
import psutil
import pytest

import localray as ray
from localray import exceptions, tune
from localray.local.workers import Threads
from localray.testing import PortabilityWarning, kill_worker
from localray.util import placement_group
from localray.util.multiprocessing import Pool
from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support import PATIENCE, run_driver, wait_until

pytestmark = [
    pytest.mark.init(local_mode=True, object_store_memory=16 * 2**20),
    pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning"),
]

shared = {}  # A global is the one way to share something with a task.


@pytest.fixture(autouse=True)
def events():
    shared["events"] = queue = SimpleQueue()
    yield lambda: queue.get(timeout=PATIENCE)
    shared.clear()


def tell(event):
    shared["events"].put(event)


def spin():
    try:
        tell("started")
        while True:
            time.sleep(0.001)
    finally:
        tell("stopped")


def price():
    return 1


@ray.remote
def total(count):
    return count * price()


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Shop:
    def __init__(self):
        self.sold = 0

    def sell(self, count=1):
        self.sold += count * price()
        return self.sold

    def call(self, function):
        return function()

    def __ray_shutdown__(self):
        tell("hook")


@ray.remote
class AsyncShop:
    async def call(self, function):
        return function()

    async def relay(self, refs):
        return await refs[0] + await total.remote(1)

    async def sleep(self):
        tell("started")
        await asyncio.sleep(1000)


def test_a_patch_reaches_tasks_and_actors_that_have_run_before(runtime):
    shop = Shop.remote()
    assert ray.get([total.remote(2), shop.sell.remote()]) == [2, 1]

    with mock.patch(f"{__name__}.price", return_value=10) as patched:
        assert ray.get([total.remote(2), shop.sell.remote()]) == [20, 11]

    assert patched.call_count == 2
    assert ray.get(total.remote(2)) == 2


def test_a_class_is_left_as_it_is(runtime):
    class Point:
        def norm(self):
            return 1

    method = Point.norm

    assert type(ray.get(call.remote(Point))) is Point
    assert Point.norm is method


def test_tasks_overlap_in_this_process_and_each_knows_itself(runtime):
    shared["barrier"] = threading.Barrier(2)

    def meet():
        shared["barrier"].wait(PATIENCE)
        with ThreadPoolExecutor(1) as pool:
            return os.getpid(), pool.submit(
                lambda: ray.get_runtime_context().get_task_id()
            ).result()

    refs = [call.remote(meet) for _ in range(2)]

    assert ray.get(refs) == [(os.getpid(), ref.task_id().hex()) for ref in refs]
    assert ray.get_runtime_context().get_task_id() is None
    assert not psutil.Process().children()


def test_arguments_results_and_closures_are_serialized(runtime):
    items = [1]

    assert ray.get(call.remote(lambda given: (given.append(2), items.append(3), given)[2], items))
    assert items == [1]
    with pytest.raises(TypeError, match="lock"):
        call.remote(id, threading.Lock())
    with pytest.raises(TypeError, match="lock"):
        ray.get(call.remote(threading.Lock))


def test_tasks_nest_deeper_than_there_are_cpus(runtime):
    @ray.remote
    def fibonacci(n):
        return n if n < 2 else sum(ray.get([fibonacci.remote(n - 1), fibonacci.remote(n - 2)]))

    assert ray.get(fibonacci.remote(6)) == 8


def test_refs_and_handles_in_globals_work_in_tasks(runtime):
    shared.update(ref=ray.put(5), shop=Shop.remote())

    def use():
        ref, own = shared["ref"], ray.put(1)
        nested = call.remote(lambda refs: ray.get(refs[0]), [ref])
        return ray.get([own, ref, total.remote(ref), nested, shared["shop"].sell.remote(own)])

    assert ray.get(call.remote(use)) == [1, 5, 5, 5, 1]


def test_async_actors_generators_groups_and_pools_work(runtime):
    @ray.remote
    def count():
        yield from range(3)

    assert ray.get(AsyncShop.remote().relay.remote([total.remote(2)])) == 3
    assert [ray.get(ref) for ref in count.remote()] == [0, 1, 2]
    with Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    group = placement_group([{"CPU": 1}])
    inside = call.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group))
    assert ray.get(inside.remote(ray.util.get_current_placement_group)).id == group.id


def test_large_objects_are_read_only_and_spill(runtime):
    register = multiprocessing.resource_tracker.register
    refs = [call.remote(np.full, 2**19, float(n)) for n in range(8)]

    assert ray.get([call.remote(np.mean, ref) for ref in refs]) == list(range(8))
    assert not ray.get(call.remote(lambda array: array.flags.writeable, refs[0]))
    assert multiprocessing.resource_tracker.register is register


def test_trials_overlap_and_leave_the_directory_alone(runtime, tmp_path):
    shared["barrier"], home = threading.Barrier(2), os.getcwd()

    def train(config):
        shared["barrier"].wait(PATIENCE)
        tune.report({"score": config["x"] * price(), "id": tune.get_context().get_trial_id()})

    with mock.patch(f"{__name__}.price", return_value=10):
        results = tune.Tuner(
            train,
            param_space={"x": tune.grid_search([1, 2])},
            run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
        ).fit()

    assert [result.metrics["score"] for result in results] == [10, 20]
    assert all(result.metrics["id"] == result.metrics["trial_id"] for result in results)
    assert os.getcwd() == home


@pytest.mark.parametrize("force", [False, True])
def test_cancel_stops_python_code(runtime, events, force):
    ref = call.remote(spin)
    assert events() == "started"

    ray.cancel(ref, force=force)

    with pytest.raises((exceptions.TaskCancelledError, exceptions.WorkerCrashedError)):
        ray.get(ref)
    assert events() == "stopped"
    assert ray.get(total.remote(1)) == 1


def test_cancel_wakes_a_task_that_waits_in_get(runtime):
    never = total.options(resources={"missing": 1}).remote(1)
    ref = call.remote(lambda refs: ray.get(refs[0]), [never])
    wait_until(lambda: "waits for an object" in str(ray.util.explain(ref)), "the task waits")

    ray.cancel(ref)

    with pytest.raises(exceptions.TaskCancelledError):
        ray.get(ref, timeout=PATIENCE)


def test_a_timeout_stops_python_code(runtime):
    with pytest.raises(exceptions.TaskTimeoutError):
        ray.get(call.options(timeout=0.05).remote(spin))


@pytest.mark.parametrize("actor", [Shop, Shop.options(max_concurrency=2), AsyncShop])
def test_kill_stops_an_actor_without_its_hook(runtime, events, actor):
    shop = actor.remote()
    running = shop.call.remote(spin)
    assert events() == "started"

    ray.kill(shop)

    with pytest.raises(exceptions.ActorDiedError):
        ray.get(running)
    assert events() == "stopped"
    ray.shutdown()
    assert shared["events"].empty()


def test_an_actor_restarts_and_ends_with_its_handle(runtime, events):
    shop = Shop.options(max_restarts=1, max_task_retries=1).remote()
    assert ray.get(shop.sell.remote(5)) == 5

    ray.kill(shop, no_restart=False)
    assert ray.get(shop.sell.remote()) == 1
    del shop

    assert events() == "hook"


def test_shutdown_leaves_nothing_whatever_is_under_way(leak_check, events):
    start = threading.Thread.start

    @ray.remote(_generator_backpressure_num_objects=1)
    def endless():
        tell("started")
        while True:
            yield bytes(200_000)

    ray.init(local_mode=True, num_cpus=8)
    actors = [AsyncShop.remote(), Shop.options(max_concurrency=3).remote()]
    work = [call.remote(spin), endless.remote(), actors[0].sleep.remote()]
    work += [actors[1].call.remote(spin), call.remote(lambda refs: ray.get(refs), [work[0]])]
    assert [events() for _ in range(4)] == ["started"] * 4
    work += [Shop.remote() for _ in range(5)]  # These are starting.

    ray.shutdown()

    assert not leak_check.leftovers()
    assert threading.Thread.start is start


def test_no_actor_sees_another_die_of_a_slow_shutdown(events, monkeypatch):
    @ray.remote(num_cpus=0, lifetime="detached")
    class Neighbour:
        async def stay(self):
            tell("started")
            await asyncio.Event().wait()

        async def watch(self, other):
            try:
                await other.stay.remote()
            except exceptions.RayActorError as error:
                tell(error)

    ray.init(local_mode=True)
    first, second = Neighbour.remote(), Neighbour.remote()
    watches = [first.watch.remote(second), second.watch.remote(first)]
    assert {events() for _ in watches} == {"started"}
    kill = Threads.kill
    monkeypatch.setattr(Threads, "kill", lambda *args: (kill(*args), time.sleep(0.2)))

    ray.shutdown()

    tell("nothing")
    assert events() == "nothing"


def test_a_thread_that_cannot_be_ended_is_named_and_starts_no_runtime(runtime, events, capfd):
    shared["release"] = threading.Event()

    @ray.remote
    def stubborn():
        try:
            tell("started")
            shared["release"].wait()
        finally:
            tell(ray.is_initialized())  # Were it not, the next call would start a runtime.

    stubborn.remote()
    assert events() == "started"

    ray.shutdown()
    shared["release"].set()

    assert "stubborn are still running" in capfd.readouterr().err
    assert events() is True
    assert not ray.is_initialized()


def test_what_needs_a_process_is_refused(runtime, monkeypatch, events):
    with_variable = call.options(runtime_env={"env_vars": {"COLOUR": "red"}})
    with pytest.raises(exceptions.RuntimeEnvSetupError, match="local_mode cannot set COLOUR"):
        ray.get(with_variable.remote(os.getenv, "COLOUR"))
    with pytest.raises(ValueError, match="would end this process"):
        kill_worker(call.remote(spin))
    ray.shutdown()

    with pytest.raises(ValueError, match=r"cannot apply runtime_env\['working_dir'\]"):
        ray.init(local_mode=True, runtime_env={"working_dir": "."})
    with pytest.raises(ValueError, match="cannot join"):
        ray.init("auto", local_mode=True)
    monkeypatch.setenv("COLOUR", "red")
    ray.init(local_mode=True)
    assert ray.get(with_variable.remote(os.getenv, "COLOUR")) == "red"


def test_the_portability_check_knows_that_ray_lacks_it(monkeypatch):
    monkeypatch.setenv("LOCALRAY_CHECK_PORTABILITY", "1")

    with pytest.warns(PortabilityWarning, match="local_mode"):
        ray.init(local_mode=True)


def test_a_script_sees_its_tasks_through_a_profiler_and_may_just_end(tmp_path):
    source = """
        import threading, localray as ray

        seen = set()
        threading.setprofile(lambda frame, *_: seen.add(frame.f_code.co_name))
        ray.init(local_mode=True)

        @ray.remote
        def greet():
            print("hello")

        ray.get(greet.remote())
        print("greet" in seen)
        """

    assert run_driver(tmp_path, source) == ("hello\nTrue\n", "")


def test_the_pytest_option_reaches_fixtures_and_plain_init(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import os, localray as ray\n"
        "pid = ray.remote(lambda: os.getpid())\n"
        "def test_fixture(localray_runtime):\n"
        "    assert ray.get(pid.remote()) == os.getpid()\n"
        "def test_own(shutdown_only):\n"
        "    assert ray.get(pid.remote()) == os.getpid()\n"
        "def test_opted_out(shutdown_only):\n"
        "    ray.init(local_mode=False)\n"
        "    assert ray.get(pid.remote()) != os.getpid()\n"
    )
    source = """
        import pytest

        raise SystemExit(pytest.main(["-p", "localray.testing.plugin", "--localray-local-mode"]))
        """

    stdout, _ = run_driver(tmp_path, source, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})

    assert "3 passed" in stdout
