"""Generators: what their callers see, how far they run ahead, and how they end."""

import asyncio
import itertools
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import localray as ray
from localray.exceptions import (
    ActorDiedError,
    RayTaskError,
    TaskCancelledError,
    WorkerCrashedError,
)
from localray.testing import kill_worker
from localray.util import state
from tests.client.test_reference_counting import files  # noqa: F401
from tests.in_workers.generators import (
    Async,
    Plain,
    PlainOnLoop,
    bounded,
    counted,
    crash,
    flaky,
    held_after,
    is_idle,
    larges,
    then_fail,
)
from tests.in_workers.holders import large
from tests.support import PATIENCE, wait_for_exit, wait_until


@ray.remote
def run(generator, *args):
    yield from generator(*args)


@ray.remote
def call(function, *args):
    return function(*args)


ACTORS = {
    "actor": lambda **options: ray.remote(Plain).options(**options).remote(),
    "threads": lambda **options: ray.remote(Plain).options(max_concurrency=2, **options).remote(),
    "loop": lambda **options: ray.remote(PlainOnLoop).options(**options).remote(),
    "async": lambda **options: ray.remote(Async).options(**options).remote(),
}


@pytest.fixture(params=["task", *ACTORS])
def anywhere(request, runtime):
    return run if request.param == "task" else ACTORS[request.param]().run


def outcomes(refs):
    """Each ref's value, or the class of its error."""
    found = []
    for ref in refs:
        try:
            found.append(ray.get(ref, timeout=PATIENCE))
        except ray.exceptions.RayError as error:
            found.append(type(error.cause if isinstance(error, RayTaskError) else error))
    return found


def test_every_kind_of_result_and_of_end(anywhere):
    assert outcomes(anywhere.remote(range, 2000)) == list(range(2000))
    assert outcomes(anywhere.remote(range, 0)) == []
    assert outcomes(anywhere.remote(then_fail, 2)) == [0, 1, KeyError]
    assert outcomes(anywhere.remote(iter, [None, large()])) == [None, large()]
    assert outcomes(anywhere.remote(lambda: [0, threading.Lock(), 2])) == [0, TypeError]

    dynamic = anywhere.options(num_returns="dynamic")
    assert outcomes(ray.get(dynamic.remote(range, 3))) == [0, 1, 2]
    assert outcomes(ray.get(dynamic.remote(range, 0))) == []
    assert outcomes(ray.get(dynamic.remote(then_fail, 2))) == [0, 1, KeyError]

    three = anywhere.options(num_returns=3)
    assert outcomes(three.remote(range, 3)) == [0, 1, 2]
    assert outcomes(three.remote(range, 1)) == [0, ValueError, ValueError]
    assert outcomes(three.remote(then_fail, 2)) == [0, 1, KeyError]
    assert outcomes(three.remote(itertools.count)) == [0, 1, 2]
    assert ray.get(anywhere.options(num_returns=1).remote(range, 1)) == 0


def test_an_item_arrives_while_its_generator_runs(runtime, gate):
    stream = run.remote(held_after, gate, "first")
    assert isinstance(stream, ray.ObjectRefGenerator)
    assert ray.get(stream) is stream
    assert ray.get(call.remote(str.upper, next(stream))) == "FIRST"
    assert not stream.next_ready()
    assert not stream.is_finished()

    gate.open()

    assert ray.get(stream.completed()) is None
    assert stream.next_ready()
    assert not stream.is_finished()
    assert outcomes(stream) == ["last"]
    assert stream.is_finished()
    assert not stream.next_ready()
    assert list(stream) == []


def test_an_error_is_the_last_ref_and_the_outcome(runtime):
    stream = run.remote(then_fail, 0)
    with pytest.raises(KeyError, match="in then_fail"):
        ray.get(stream.completed())
    assert stream.next_ready()
    assert outcomes(stream) == [KeyError]
    assert stream.is_finished()

    failed_input = call.remote(int, "x")
    assert outcomes(run.remote(range, failed_input)) == [ValueError]
    assert [task.state for task in state.list_tasks()] == ["FAILED"] * 3


def test_the_outcome_can_be_read_first_however_quick_the_calls(runtime):
    for _ in range(200):
        stream = run.remote(range, 0)
        assert ray.get(stream.completed()) is None
        assert list(stream) == []


def test_wait_takes_generators_among_refs(runtime, gate):
    stream, ref = run.remote(held_after, gate, "first"), ray.put(1)
    assert ray.wait([stream, ref], num_returns=2, timeout=PATIENCE) == ([stream, ref], [])
    next(stream)
    assert ray.wait([stream, ref], num_returns=2, timeout=0.05) == ([ref], [stream])

    gate.open()

    assert ray.wait([stream], timeout=PATIENCE) == ([stream], [])
    assert outcomes(stream) == ["last"]
    assert ray.wait([stream], timeout=0) == ([stream], [])


def test_async_for_survives_a_cancelled_wait(runtime, gate):
    async def read(stream):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        gate.open()
        return [await ref async for ref in stream]

    assert asyncio.run(read(bounded(run).remote(held_after, gate))) == ["last"]


def test_threads_that_share_a_generator_get_each_item_once(runtime):
    stream = bounded(run, 50).remote(range, 3000)
    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(outcomes, [stream] * 4))
    assert sorted(itertools.chain(*shares)) == list(range(3000))


@pytest.mark.init(num_cpus=1)
def test_a_task_that_reads_a_generator_lends_it_its_cpu(runtime):
    total = call.remote(lambda: sum(ray.get(ref) for ref in bounded(run).remote(range, 5)))
    assert ray.get(total, timeout=PATIENCE) == 10


def test_a_dynamic_result_can_be_passed_on_before_it_exists(runtime, gate):
    result = run.options(num_returns="dynamic").remote(held_after, gate, large(), 2)
    direct = call.remote(lambda refs: ray.get(list(refs)), result)
    nested = call.remote(lambda box: ray.get(list(ray.get(box[0]))), [result])
    gate.open()
    assert ray.get([direct, nested]) == [[large(), 2, "last"]] * 2
    refs = ray.get(result)
    assert isinstance(refs, ray.DynamicObjectRefGenerator)
    assert (len(refs), len(list(refs)), len(refs)) == (3, 3, 0)


def test_mistakes_are_explained(runtime):
    stream = run.remote(range, 1)
    with pytest.raises(TypeError, match="only its caller can read it"):
        pickle.dumps(stream)
    with pytest.raises(TypeError, match="only its caller can read it"):
        call.remote(list, stream)
    with pytest.raises(TypeError, match="Iterate over it"):
        ray.get([stream])
    with pytest.raises(ValueError, match="only be used with generator functions"):
        call.options(num_returns="streaming").remote(int)
    with pytest.raises(ValueError, match="'streaming' or 'dynamic'"):
        run.options(num_returns="stream")
    with pytest.raises(ValueError, match="-1 for no limit"):
        bounded(run, 0)


# Backpressure and cancellation


def test_a_generator_stays_within_its_limit_until_it_is_dropped(anywhere, gate):
    stream = bounded(anywhere, 2).remote(counted, gate, 30)
    for taken in range(6):
        gate.wait_for_arrivals(taken + 2)
        assert not ray.wait([stream.completed()], timeout=0.01)[0]
        assert len(gate.arrivals()) == taken + 2
        assert ray.get(next(stream)) == taken

    completed = stream.completed()
    del stream

    assert ray.get(completed, timeout=PATIENCE) is None
    assert len(gate.arrivals()) == 30


def test_many_paused_generators_can_be_read_in_turn(runtime):
    for stream in [bounded(run).remote(range, 2) for _ in range(100)]:
        assert outcomes(stream) == [0, 1]


def test_cancel_ends_a_generator_that_is_paused_or_busy(anywhere, new_gate):
    for limit in (3, -1):
        gate, ended = new_gate(), new_gate()
        stream = bounded(anywhere, limit).remote(counted, gate, None, ended)
        next(stream)
        gate.wait_for_arrivals(4)

        ray.cancel(stream)

        assert outcomes([stream.completed()]) == [TaskCancelledError]
        assert outcomes(stream) == [TaskCancelledError]
        ended.wait_for_arrivals()


def long_backlog(gate):
    """So many unread items that other threads get a turn while they are discarded."""
    stream = run.remote(held_after, gate, *range(100_000))
    gate.wait_for_arrivals()
    return stream


def test_no_item_follows_the_news_that_a_generator_was_cancelled(runtime, gate):
    stream = long_backlog(gate)
    completed = stream.completed().future()

    ray.cancel(stream)

    deadline = time.monotonic() + PATIENCE
    while not completed.done():  # A thread that waited could do the discarding itself.
        assert time.monotonic() < deadline
    assert outcomes(stream) == [TaskCancelledError]


def test_a_reader_finds_no_gap_in_the_items_of_a_generator_that_is_being_cancelled(runtime, gate):
    stream = long_backlog(gate)

    ray.cancel(stream)

    read = []
    for ref in stream:
        read += outcomes([ref])
        time.sleep(0.0001)  # The runtime's thread gets to work between two items.
    assert read == [*range(len(read) - 1), TaskCancelledError]


@pytest.mark.parametrize("force", [False, True])
def test_cancel_interrupts_a_task_between_its_items(runtime, gate, force):
    stream = run.remote(held_after, gate, "first")
    first = next(stream)
    gate.wait_for_arrivals()
    ray.cancel(first, force=force)
    assert outcomes([first, *stream]) == ["first", TaskCancelledError]


def test_shutdown_ends_a_stream(runtime, gate):
    stream = run.remote(held_after, gate)
    ray.shutdown()
    assert len(list(stream)) == 1


# Retries


def test_a_retry_continues_where_the_reader_was(runtime, new_gate):
    expected = [(0, 1), (1, 2), (2, 3), (3, 3)]
    actor = ACTORS["actor"](max_restarts=2, max_task_retries=2)
    assert outcomes(run.remote(flaky, new_gate(), crash)) == expected
    assert outcomes(bounded(actor.run).remote(flaky, new_gate(), crash)) == expected
    retrying = bounded(run, retry_exceptions=[ZeroDivisionError])
    assert outcomes(retrying.remote(flaky, new_gate(), lambda: 1 / 0)) == expected


def test_a_dynamic_result_comes_from_one_attempt(runtime, gate):
    result = run.options(num_returns="dynamic").remote(flaky, gate, crash)
    assert outcomes(ray.get(result)) == [(number, 3) for number in range(4)]


def test_a_crash_follows_the_items_that_were_yielded(runtime, new_gate):
    once = run.options(max_retries=0)
    assert outcomes(once.remote(flaky, new_gate(), crash)) == [(0, 1), WorkerCrashedError]
    stream = ACTORS["actor"]().run.remote(flaky, new_gate(), crash)
    assert outcomes(stream) == [(0, 1), ActorDiedError]
    dynamic = once.options(num_returns="dynamic").remote(flaky, new_gate(), crash)
    assert outcomes([dynamic]) == [WorkerCrashedError]


def test_a_generator_that_dies_while_paused_is_retried(runtime, gate):
    stream = bounded(run, 2).remote(counted, gate, 5)
    gate.wait_for_arrivals(2)
    kill_worker(stream.completed())
    assert outcomes(stream) == list(range(5))


# Memory


def test_each_item_lasts_as_long_as_its_own_ref(files, gate):  # noqa: F811
    stream = run.remote(larges, 3, gate)
    gate.wait_for_arrivals()
    first = next(stream)
    next(stream)
    files.wait_for(2)

    completed = stream.completed()
    del stream
    files.wait_for(1)
    gate.open()
    ray.get(completed)
    files.wait_for(1)

    assert ray.get(first) == large(0)
    del first
    files.wait_for(0)


def test_refs_inside_items_outlive_their_worker(files):  # noqa: F811
    stream = run.remote(lambda: ((os.getpid(), ray.put(large(n))) for n in range(2)))
    ray.get(stream.completed())
    pid = ray.get(next(stream))[0]
    os.kill(pid, signal.SIGKILL)
    wait_for_exit(pid)
    files.wait_for(1)
    assert ray.get(ray.get(next(stream))[1]) == large(1)
    files.wait_for(0)


def test_no_way_of_ending_leaves_an_item_behind(files, new_gate):  # noqa: F811
    def failing():
        yield large()
        raise KeyError(large())

    for returns in ("streaming", "dynamic", 3):
        options = {"num_returns": returns, "retry_exceptions": True, "max_retries": 1}
        result = run.options(**options).remote(failing)
        assert KeyError in outcomes(ray.get(result) if returns == "dynamic" else result)
        del result
        files.wait_for(0)

    gate = new_gate()
    stream = run.remote(larges, 2, gate)
    gate.wait_for_arrivals()
    ray.cancel(stream, force=True)
    files.wait_for(0)


def test_an_item_that_its_dying_worker_never_sent_is_freed(files):  # noqa: F811
    def dies_in_sending():
        from localray.worker.mailbox import Channel

        yield large(1)
        Channel.reply = lambda *_: crash()
        yield large(2)

    stream = run.options(max_retries=0).remote(dies_in_sending)
    assert outcomes(stream) == [large(1), WorkerCrashedError]
    files.wait_for(0)


@pytest.mark.parametrize(
    ("kind", "limit"), [("task", 2), ("actor", 2), ("actor", -1), ("async", 2)]
)
def test_a_generator_ends_with_its_caller(files, gate, kind, limit):  # noqa: F811
    def endless():
        yield from larges(2)
        gate.arrive()
        yield from itertools.count()

    def start(function):
        threading.current_thread().stream = bounded(function, limit).remote(endless)
        next(threading.current_thread().stream)

    producer = None if kind == "task" else ACTORS[kind]()
    caller = ACTORS["actor"]()
    ray.get(caller.call.remote(start, producer.run if producer else run))
    gate.wait_for_arrivals()

    ray.kill(caller)

    files.wait_for(0)
    if producer:
        wait_until(lambda: ray.get(producer.call.remote(is_idle), timeout=PATIENCE), "it is idle")
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "both CPUs are free")
