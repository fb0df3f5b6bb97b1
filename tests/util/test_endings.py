"""No library outwaits its runtime, a callback that raises, or Ctrl-C."""

import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import joblib
import psutil
import pyarrow
import pytest

import localray as ray
from localray import data, testing
from localray.exceptions import RayError, RaySystemError
from localray.util import ActorPool, Executor, as_completed, map_unordered, progress
from localray.util.joblib import register_ray
from localray.util.multiprocessing import Pool
from localray.util.pools import errors
from localray.util.pools.runtime_watch import RuntimeWatch
from localray.util.pools.supervisor import ActorSupervisor
from localray.util.queue import Queue
from tests.support import PATIENCE, wait_until

pyarrow.enable_signal_handlers(False)  # Their pipe stays open, and would count as a leak.


@ray.remote(num_cpus=0)
class Runner:
    def run(self, function):
        return function()


def control_process():
    (control,) = [child for child in psutil.Process().children() if child.children()]
    return control


ENDINGS = {
    "control is killed": lambda: control_process().kill(),
    "the daemon is killed": lambda: control_process().children()[0].kill(),
    "shutdown": ray.shutdown,
}


@pytest.mark.init(num_cpus=16)
@pytest.mark.parametrize("ending", ENDINGS)
def test_every_wait_ends_with_the_runtime(runtime, gate, ending):
    def hold(value=None):
        gate.pass_through()

    class Holder:
        def __call__(self, row):
            gate.pass_through()

    def with_pool():
        with Pool(1) as pool:
            pool.map(hold, range(5), chunksize=1)

    def with_endless_imap():
        pool = Pool(1)
        results = pool.imap(hold, itertools.count())
        pool.close()
        pool.join()
        next(results)

    def with_executor():
        with Executor(1) as executor:
            futures = [executor.submit(hold) for _ in range(5)]
        futures[-1].result()

    def with_joblib():
        with joblib.parallel_config(backend="ray"):
            joblib.Parallel(2)(joblib.delayed(hold)() for _ in range(9))

    def with_supervisor():
        while True:
            supervisor.wait(0.1)

    register_ray()
    task, shared, supervisor = ray.remote(hold), Queue(), ActorSupervisor(Runner)
    actors, held = ActorPool([Runner.remote()]), task.remote()
    waits = [
        with_pool,
        with_endless_imap,
        with_executor,
        with_joblib,
        lambda: list(actors.map(lambda actor, _: actor.run.remote(hold), range(3))),
        lambda: list(map_unordered(task, range(3), backpressure_size=1)),
        lambda: data.range(1).map(hold).take_all(),
        lambda: data.range(1).map(Holder, concurrency=1).take_all(),
        lambda: list(as_completed([held])),
        lambda: ray.get(progress([held])),
        shared.get,
        with_supervisor,
    ]
    with ThreadPoolExecutor(len(waits)) as threads:
        outcomes = [threads.submit(wait) for wait in waits]
        try:
            gate.wait_for_arrivals(10)
        finally:
            ENDINGS[ending]()
        raised = [outcome.exception(PATIENCE) for outcome in outcomes]

    # A ref from before shutdown() raises ValueError.
    assert all(isinstance(error, RayError | BrokenProcessPool | ValueError) for error in raised)
    assert isinstance(raised[2], BrokenProcessPool)
    shared.shutdown()
    assert ray.is_initialized() == (ending != "shutdown")


def a_stalled_pipeline(gate):
    data.range(1).map(lambda row: gate.pass_through()).take_all()


def a_batch_of_joblib(gate):
    register_ray()
    with joblib.parallel_config(backend="ray"):
        joblib.Parallel(2)([joblib.delayed(abs)(1)])


@pytest.mark.parametrize(
    ("check", "passes", "work"),
    [
        ("check_alive", 1, a_stalled_pipeline),
        ("check_connected", 0, a_batch_of_joblib),
        ("check_connected", 0, lambda gate: ActorSupervisor(Runner).start()),
    ],
)
def test_a_shutdown_just_after_a_librarys_check_starts_no_new_runtime(
    runtime, gate, monkeypatch, check, passes, work
):
    real, calls = getattr(RuntimeWatch, check), itertools.count()

    def check_then_shut_down(watch):
        real(watch)
        if next(calls) == passes:
            ray.shutdown()

    monkeypatch.setattr(RuntimeWatch, check, check_then_shut_down)

    with pytest.raises(RaySystemError, match="shutdown"):
        work(gate)

    assert not ray.is_initialized()
    assert ray.get(ray.put(1)) == 1  # The program's own next call still starts one.


def test_work_that_is_resumed_after_shutdown_starts_no_runtime(runtime):
    batches = iter(data.range(500, override_num_blocks=500).iter_batches(batch_size=1))
    refs = map_unordered(ray.remote(lambda x: x), range(9), backpressure_size=1)
    supervisor, gate = ActorSupervisor(Runner), testing.Gate()
    next(batches), next(refs)
    with ThreadPoolExecutor(1) as thread:
        at_the_gate = thread.submit(gate.pass_through)
        gate.wait_for_arrivals()
        ray.shutdown()
        assert "shutdown()" in str(at_the_gate.exception(PATIENCE))

    for resume in lambda: list(batches), lambda: next(refs), supervisor.start:
        with pytest.raises((RaySystemError, ValueError), match="shutdown"):
            resume()
        assert not ray.is_initialized()


def test_a_callback_that_exits_or_waits_for_its_executor_stops_no_other_call(runtime, gate, capfd):
    with Executor(2) as executor:
        held = [executor.submit(gate.pass_through) for _ in range(2)]
        for future in held:
            future.add_done_callback(lambda _: executor.shutdown())
            future.add_done_callback(sys.exit)
        later = [executor.submit(abs, -number) for number in range(4)]
        gate.wait_for_arrivals(2)
        gate.open()

        assert [future.result(PATIENCE) for future in later] == [0, 1, 2, 3]
    assert capfd.readouterr().err.count("SystemExit") == 2


def test_an_error_on_a_pools_own_thread_reaches_those_who_wait(runtime, monkeypatch):
    def run_out_of_memory(_):
        raise MemoryError

    monkeypatch.setattr(errors, "original", run_out_of_memory)
    with Pool(1) as pool:
        results = [pool.apply_async(int, ["x"]) for _ in range(3)]
        for result in results:
            with pytest.raises(MemoryError):
                result.get(PATIENCE)


def test_an_iterable_that_raises_generator_exit_stops_no_other_call(runtime):
    def leave():
        raise GeneratorExit

    with Pool(1) as pool:
        with pytest.raises(GeneratorExit):
            pool.imap(abs, iter(leave, None)).next(PATIENCE)
        assert pool.imap(abs, [-1]).next(PATIENCE) == 1


def test_a_dropped_imap_runs_on_but_keeps_no_result(runtime, gate):
    def work(number):
        if number:
            gate.pass_through()
        return {number}  # A set can have a weak reference.

    with Pool(1) as pool:
        results = pool.imap(work, range(3))
        wait_until(lambda: results._items, "the first result has come")
        first = weakref.ref(results._items[0])
        results = None

        wait_until(lambda: first() is None, "the result has been freed")
        gate.open()
        gate.wait_for_arrivals(2)


def interrupt_at(step, function):
    """Raise KeyboardInterrupt at one call or return inside `function`. False if it has fewer."""
    steps = itertools.count()

    def watch(frame, event, _):
        if event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        function()
    except KeyboardInterrupt:
        return True
    except Exception:
        pass  # Its timeout has passed.
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("kind", ["apply_async", "imap", "submit"])
def test_ctrl_c_anywhere_in_a_wait_leaves_the_pool_working(runtime, new_gate, kind):
    def start(gate):
        if kind == "submit":
            return pool.submit(gate.pass_through).result
        if kind == "imap":
            return pool.imap(lambda _: gate.pass_through(), [0]).next
        return pool.apply_async(gate.pass_through).get

    with (Executor if kind == "submit" else Pool)(1) as pool:
        for step in itertools.count():
            wait = start(gate := new_gate())
            was_interrupted = interrupt_at(step, lambda wait=wait: wait(0.001))
            gate.open()
            assert wait(PATIENCE) is None
            if not was_interrupted:
                break
    assert step > 5


def test_ctrl_c_while_an_actor_pool_reads_a_result_keeps_it(runtime, gate):
    def load():
        if gate.arrive() == 1:
            raise KeyboardInterrupt
        return "result"

    class Slow:
        def __reduce__(self):
            return load, ()

    pool = ActorPool([Runner.remote()])
    pool.submit(lambda actor, function: actor.run.remote(function), Slow)

    with pytest.raises(KeyboardInterrupt):
        pool.get_next()
    assert (pool.get_next(), pool.has_next()) == ("result", False)


@pytest.mark.init(local_mode=True)
def test_in_local_mode_a_killed_actors_pool_and_waits_end_with_it(runtime):
    @ray.remote
    class Owner:
        def __init__(self):
            self.pool = Pool(1)

        def work(self, shared):
            shared.put(self.pool.apply(abs, [-1]))
            shared.get()
            return shared.get()

    def count_getters():
        return ray.get(shared.actor.__ray_call__.remote(lambda actor: len(actor._getters)))

    shared, owner = Queue(), Owner.remote()
    owner.work.remote(shared)
    wait_until(count_getters, "the actor waits")

    ray.kill(owner)
    shared.put("item")

    assert shared.get_nowait() == "item"
    wait_until(
        lambda: (
            not any(thread.name.startswith("localray-pool") for thread in threading.enumerate())
        ),
        "the pool's threads have ended",
    )
