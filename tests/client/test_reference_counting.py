"""An object lasts as long as anything holds it, and no longer, whatever the thread.

Each object here is larger than the store's memory, so it is a file for as long as it lives.
"""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import localray as ray
from localray.exceptions import RayActorError, TaskCancelledError, WorkerCrashedError
from tests.in_workers.holders import STORE, AsyncBox, Box, Unbuildable, fail_with, large, unwrap
from tests.support import run_driver, wait_for_exit, wait_until


class Files:
    def __init__(self, directory):
        self._directory = directory

    def now(self):
        return set(self._directory.glob("*/*"))

    def catch_up(self):
        """Releases keep their order: when a new object is gone, so are those dropped before."""
        before, marker, added = self.now(), ray.put(large(0)), self.now()
        del marker
        # A task may have added a file too, so one that goes is enough.
        wait_until(lambda: added - before - self.now(), "a dropped object is gone")

    def wait_for(self, count):
        wait_until(lambda: len(self.now()) == count, f"{count} objects are stored")


@pytest.fixture
def files(tmp_path):
    spill = tmp_path / "spill"
    ray.init("local", num_cpus=2, object_store_memory=STORE, object_spilling_directory=spill)
    gc.disable()  # Memory must come back without a collection, which may never happen.
    yield Files(spill)
    gc.enable()


@ray.remote
def echo(value):
    return value


@ray.remote
def call(function, *args):
    return function(*args)


def boxed(box, content):
    ray.get(box.set.remote(content))
    return box


HOLDERS = {
    "an object": lambda ref: ray.put([ref]),
    "a result": lambda ref: echo.remote([ref]),
    "a copy made by a task": lambda ref: echo.remote(ref),
    "an object put by a task": lambda ref: call.remote(ray.put, [ref]),
    "a nested task's result": lambda ref: call.remote(lambda x: echo.remote(x), [ref]),
    "a retired worker's task": lambda ref: ray.remote(max_calls=1)(lambda x: echo.remote(x)).remote(
        [ref]
    ),
    "one of several results": lambda ref: echo.options(num_returns=2).remote(([ref], [ref]))[1],
    "an error": lambda ref: call.remote(fail_with, [ref]),
    "a large error": lambda ref: call.remote(fail_with, ref),
    "an error passed on": lambda ref: echo.remote(echo.remote(call.remote(fail_with, [ref]))),
    "an actor": lambda ref: boxed(Box.remote(), [ref]),
    "a threaded actor": lambda ref: boxed(Box.options(max_concurrency=2).remote(), [ref]),
    "an async actor": lambda ref: boxed(AsyncBox.remote(), [ref]),
    "a constructor": lambda ref: Box.remote([ref]),
    "an actor in an actor": lambda ref: Box.remote(Box.remote([ref])),
    "an actor made by a task": lambda ref: call.remote(lambda x: Box.remote(x), [ref]),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_an_object_lasts_exactly_as_long_as_its_holder(files, hold):
    holder = hold(ray.put(large()))
    for _ in range(2):
        files.catch_up()
        assert unwrap(holder) == large()

    del holder
    files.wait_for(0)


def test_results_that_nobody_waits_for_are_freed(files):
    box = Box.remote()
    for _ in range(5):
        box.run.remote(large)
        box.run.remote(lambda: [ray.put(large())])
        box.run.options(num_returns=0).remote(large)
        box.run.remote(len, large())
    ray.get(box.get.remote())

    files.wait_for(0)


def test_a_very_deep_chain_is_freed_from_its_head(files):
    head = ray.put(large())
    for _ in range(20_000):
        head = ray.put([head])
    files.catch_up()
    assert len(files.now()) == 1

    del head
    files.wait_for(0)


def test_a_chain_of_tasks_keeps_only_its_last_result(files):
    ref = ray.put(large())
    for _ in range(20):
        ref = echo.remote(ref)

    assert ray.get(ref) == large()
    files.wait_for(1)


@pytest.mark.parametrize("cls", [Box, Box.options(max_concurrency=2), AsyncBox])
def test_an_idle_actor_frees_what_it_has_let_go(files, cls):
    box = boxed(cls.remote(), [ray.put(large())])

    ray.get(box.set.remote(None))

    files.wait_for(0)


def test_constructor_arguments_last_as_long_as_a_restart_may_need_them(files):
    box = Box.options(max_restarts=1, max_task_retries=-1).remote([ray.put(large())])
    pid = ray.get(box.run.remote(os.getpid))
    ray.get(box.set.remote(None))
    files.catch_up()

    os.kill(pid, signal.SIGKILL)

    assert unwrap(box) == large()
    ray.get(box.set.remote(None))
    files.wait_for(0)


def test_the_error_of_a_constructor_is_freed_with_the_handle(files):
    actor = Unbuildable.remote(large)
    with pytest.raises(RayActorError):
        ray.get(actor.get.remote())
    files.wait_for(1)

    del actor
    files.wait_for(0)


def test_the_error_of_a_constructor_is_freed_if_the_handle_went_first(files, gate):
    Unbuildable.remote(lambda: gate.pass_through() or large())
    [pid] = gate.wait_for_arrivals()
    files.catch_up()

    gate.open()
    wait_for_exit(pid)

    files.wait_for(0)


@pytest.mark.parametrize("mishap", [lambda _: os._exit(1), fail_with], ids=["crash", "error"])
def test_a_retried_task_has_its_arguments_and_leaves_nothing_of_lost_attempts(files, gate, mishap):
    @ray.remote(retry_exceptions=True)
    def third_time_lucky(by_value, by_ref, nested):
        made = ray.put(large(4))
        if gate.arrive() < 3:
            mishap([made, nested])
        return [value[0] for value in (by_value, by_ref, unwrap(nested))]

    result = third_time_lucky.remote(large(1), ray.put(large(2)), [ray.put(large(3))])

    assert ray.get(result) == [1, 2, 3]
    files.wait_for(0)


def test_a_crashed_holder_frees_only_what_nobody_else_holds(files):
    shared = ray.put(large(1))
    box = boxed(Box.remote(), [shared, ray.put(large(2))])

    os.kill(ray.get(box.run.remote(os.getpid)), signal.SIGKILL)

    files.wait_for(1)
    assert ray.get(shared) == large(1)


def test_a_result_is_freed_if_its_caller_dies_before_reading_it(files, gate):
    maker, caller = Box.remote(), Box.remote()
    pid = ray.get(caller.run.remote(os.getpid))
    caller.run.remote(lambda box: [box.run.remote(lambda: gate.pass_through() or large())], maker)
    gate.wait_for_arrivals()
    os.kill(pid, signal.SIGSTOP)
    gate.open()
    ray.get(maker.get.remote())
    assert len(files.now()) == 1

    ray.kill(caller)

    files.wait_for(0)


@pytest.mark.parametrize("force", [False, True])
def test_cancelled_tasks_free_their_arguments(files, gate, force):
    block = ray.remote(lambda *_: gate.pass_through())
    refs = [block.remote(large(), [ray.put(large())]) for _ in range(3)]  # One has to queue.
    refs.append(block.remote(large(), ray.put(large()), refs[0]))
    gate.wait_for_arrivals(2)

    for ref in reversed(refs):
        ray.cancel(ref, force=force)
        with pytest.raises((TaskCancelledError, WorkerCrashedError)):
            ray.get(ref)

    files.wait_for(0)


def test_cancelled_actor_calls_free_their_arguments_and_results(files, gate):
    box = Box.remote()
    refs = [box.run.remote(lambda x: gate.pass_through() or x, large()) for _ in range(2)]
    gate.wait_for_arrivals()

    for ref in refs:
        ray.cancel(ref)
    ray.wait(refs[1:])
    gate.open()

    ray.get(box.get.remote())
    files.wait_for(0)


@pytest.mark.parametrize("how", ["cancelled", "another input failed"])
def test_a_call_that_ended_while_awaiting_an_input_does_not_keep_its_actor(files, gate, how):
    box = Box.remote()
    pid = ray.get(box.run.remote(os.getpid))
    pending = call.remote(gate.pass_through)
    if how == "cancelled":
        ray.cancel(ref := box.set.remote(pending))
    else:
        ref = box.run.remote(pending, call.remote(fail_with))
    ray.wait([ref])

    del box
    wait_for_exit(pid)


# Threads and the garbage collector


def test_many_threads_submit_share_and_get_at_once(files, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    box, common = Box.remote(), ray.put(large())
    sys.setswitchinterval(1e-5)

    def work(thread):
        for number in range(40):
            value = b"%d %d" % (thread, number)
            assert unwrap(echo.remote([ray.put(value)])) == value
            assert unwrap(box.run.remote(ray.put, [echo.remote(value)])) == value
            assert ray.get(echo.remote([common])) == [common]
        return unwrap(echo.remote([ray.put(large(thread))]))[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))
    files.wait_for(1)


def test_refs_in_cycles_are_freed_by_a_collection_on_another_thread(files):
    cycle = [ray.put(large())]
    cycle.append(cycle)
    del cycle

    with ThreadPoolExecutor(1) as pool:
        pool.submit(gc.collect).result()

    files.wait_for(0)


@pytest.mark.parametrize(
    "action",
    [
        "echo.remote([ray.put(1)])",
        "box.echo.remote(1)",
        "echo.remote(bytes(200_000))",
        "ray.kill(victim)",
        "ray.cancel(echo.remote(1), force=True)",
        "ray.get(box.echo.remote(1))",
    ],
)
def test_a_destructor_may_use_the_runtime_wherever_the_collector_strikes(tmp_path, action):
    source = f"""
        import faulthandler, gc, itertools
        import localray as ray

        @ray.remote
        class Box:
            def echo(self, value):
                return value

        echo = ray.remote(lambda value: value)
        ray.init(num_cpus=1)
        box, victim = Box.remote(), Box.remote()
        ray.get([echo.remote(0), box.echo.remote(0)])
        done = []

        class Litter:
            def __init__(self):
                self.cycle = self

            def __del__(self):
                try:
                    {action}
                    done.append(True)
                except RuntimeError as error:
                    assert "__del__" in str(error)

        faulthandler.dump_traceback_later(20, exit=True)
        # The collector runs after this many allocations, so each round strikes a little later.
        for allocations, target in itertools.product(range(1, 40), [echo, box.echo]):
            ray.get([echo.remote(0), box.echo.remote(0)])
            gc.collect(0)
            Litter()
            gc.set_threshold(allocations)
            assert ray.get(target.remote(allocations)) == allocations
            gc.set_threshold(700)
        gc.collect()
        print(bool(done))
    """
    assert run_driver(tmp_path, source) == ("True\n", "")


def test_a_destructor_that_submits_as_python_exits_is_refused(tmp_path):
    source = """
        import localray as ray

        class Report:
            def __del__(self):
                send.remote()

        send, report = ray.remote(lambda: None), Report()
        ray.get(send.remote())
    """
    assert "Python is exiting" in run_driver(tmp_path, source)[1]
