"""Collecting results: get, wait, futures and await, and the ids behind refs."""

import asyncio
import concurrent.futures
import pickle
import queue

import pytest

import localray as ray
from localray.exceptions import GetTimeoutError, RayTaskError
from tests.support import PATIENCE


@ray.remote
def echo(value):
    return value


@ray.remote
def after(gate, value):
    gate.pass_through()
    return value


@ray.remote
def fail():
    raise KeyError("missing")


def test_get_keeps_the_order_and_repeats_of_its_list(runtime, gate):
    slow, fast = after.remote(gate, "slow"), echo.remote("fast")
    ray.get(fast)
    gate.open()

    assert ray.get([slow, fast, ray.put("put"), slow]) == ["slow", "fast", "put", "slow"]
    assert ray.get([]) == []


def test_each_get_gives_a_fresh_copy(runtime):
    for ref in echo.remote([1]), ray.put([1]):
        ray.get(ref).append(2)

        assert ray.get(ref) == [1]


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_get_times_out_and_can_be_tried_again(runtime, gate, timeout):
    ready, pending = ray.put(1), after.remote(gate, 2)

    for refs in pending, [ready, pending]:
        with pytest.raises(GetTimeoutError, match="Get timed out") as caught:
            ray.get(refs, timeout=timeout)
        assert isinstance(caught.value, TimeoutError)

    gate.open()
    assert ray.get([ready, pending]) == [1, 2]
    assert ray.get([ready, pending], timeout=timeout) == [1, 2]


def test_polling_with_a_zero_timeout_makes_progress(runtime):
    @ray.remote
    def poll(box):
        while True:
            try:
                return ray.get(box[0], timeout=0)
            except GetTimeoutError:
                pass

    assert ray.get(poll.remote([echo.remote(7)]), timeout=PATIENCE) == 7


def test_get_of_a_list_raises_without_waiting_for_the_rest(runtime, gate):
    with pytest.raises(KeyError):
        ray.get([after.remote(gate, 1), fail.remote()], timeout=PATIENCE)


def test_get_of_a_list_raises_the_first_of_its_errors(runtime):
    refs = [echo.remote(1), ray.remote(lambda: 1 / 0).remote(), fail.remote()]
    ray.wait(refs, num_returns=3)

    with pytest.raises(ZeroDivisionError):
        ray.get(refs)
    with pytest.raises(KeyError):
        ray.get(refs[::-1])


def test_wait_splits_ready_from_pending(runtime, gate):
    slow, fast = after.remote(gate, 1), echo.remote(2)
    refs = [slow, fast]

    assert ray.wait(refs) == ([fast], [slow])
    gate.open()
    assert ray.wait(refs, num_returns=2) == ([slow, fast], [])
    assert refs == [slow, fast]
    assert ray.wait([]) == ([], [])


def test_wait_returns_no_more_than_asked_in_the_order_given(runtime):
    refs = [echo.remote(n) for n in range(5)]
    ray.get(refs)
    refs.reverse()

    ready, rest = ray.wait(refs, num_returns=2)

    assert len(ready) == 2
    assert ready == [ref for ref in refs if ref in ready]
    assert rest == [ref for ref in refs if ref not in ready]


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_wait_returns_what_it_has_at_the_timeout(runtime, gate, timeout):
    pending, ready = after.remote(gate, 1), ray.put(2)

    assert ray.wait([pending, ready], num_returns=2, timeout=timeout) == ([ready], [pending])


def test_wait_counts_a_failure_as_ready(runtime):
    ref = fail.remote()

    assert ray.wait([ref], timeout=PATIENCE) == ([ref], [])


@pytest.mark.parametrize("options", [{}, {"timeout": 0}, {"fetch_local": False}], ids=str)
def test_a_wait_loop_yields_each_ref_once(runtime, options):
    @ray.remote
    def drain(pending):
        values = []
        while pending:
            ready, pending = ray.wait(pending, **options)
            values += ray.get(ready)
        return sorted(values)

    refs = [echo.remote(n) for n in range(100)]

    assert ray.get(drain.remote(refs), timeout=PATIENCE) == list(range(100))


def test_threads_submit_and_get_at_once(runtime):
    def work(thread):
        return [ray.get(echo.remote(ray.put((thread, n)))) for n in range(25)]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        results = list(threads.map(work, range(8)))

    assert results == [[(thread, n) for n in range(25)] for thread in range(8)]


def test_threads_blocked_on_one_ref_all_wake_and_hold_up_nobody(runtime, gate):
    ref = after.remote(gate, "shared")

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        blocked = [threads.submit(ray.get, ref) for _ in range(4)]
        gate.wait_for_arrivals()
        meanwhile = ray.get(echo.remote("meanwhile"))
        gate.open()

    assert meanwhile == "meanwhile"
    assert [future.result() for future in blocked] == ["shared"] * 4


def test_threads_inside_a_task_submit_and_get(runtime):
    @ray.remote
    def fan_out():
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            return list(threads.map(lambda n: ray.get(echo.remote(n)), range(20)))

    assert ray.get(fan_out.remote()) == list(range(20))


def test_a_future_completes_with_the_value_and_calls_back(runtime, gate):
    seen = queue.SimpleQueue()
    future = after.remote(gate, "value").future()  # The future alone must keep the object.
    future.add_done_callback(lambda done: seen.put(done.result()))

    assert isinstance(future, concurrent.futures.Future)
    assert not future.done()
    gate.open()
    assert seen.get(timeout=PATIENCE) == "value"
    assert ray.put("ready").future().result(PATIENCE) == "ready"


def test_a_future_carries_the_error(runtime):
    error = fail.remote().future().exception(PATIENCE)

    assert isinstance(error, KeyError)
    assert isinstance(error, RayTaskError)


def test_refs_can_be_awaited(runtime):
    async def main():
        with pytest.raises(KeyError):
            await fail.remote()
        return await ray.put("put"), await asyncio.gather(*[echo.remote(n) for n in range(3)])

    assert asyncio.run(main()) == ("put", [0, 1, 2])


def test_asyncio_can_wait_for_the_first_of_several_refs(runtime, gate):
    async def main():
        slow, quick = after.remote(gate, "slow").as_future(), echo.remote("quick").as_future()
        done, pending = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
        assert (done, pending) == ({quick}, {slow})
        gate.open()
        return quick.result(), await slow

    assert asyncio.run(main()) == ("quick", "slow")


def test_an_abandoned_await_blocks_no_loop_and_leaves_the_task_running(runtime, gate):
    ref = after.remote(gate, "value")

    async def get(timeout):
        return await asyncio.wait_for(ref, timeout)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(get(0.05))
    gate.open()

    assert asyncio.run(get(PATIENCE)) == "value"


def test_a_ref_keeps_its_identity_on_a_round_trip(runtime):
    ref, other = echo.remote(1), echo.remote(1)

    [returned] = ray.get(echo.remote([ref]))

    assert {ref: "found"}[returned] == "found"
    assert ref != other
    assert ref != ref.hex()


def test_a_ref_shows_its_id(runtime):
    ref = echo.remote(1)

    assert bytes.fromhex(ref.hex()) == ref.binary()
    assert repr(ref) == f"ObjectRef({ref.hex()})"
    assert ray.ObjectRef(ref.binary()) == ref
    assert not ref.is_nil()
    assert ray.ObjectRef.nil().is_nil()
    assert ray.ObjectID is ray.ObjectRef


def test_a_ref_names_its_task_and_job(runtime):
    @ray.remote(num_returns=2)
    def identify():
        return ray.get_runtime_context().get_task_id(), None

    first, second = identify.remote()

    assert isinstance(first.task_id(), ray.TaskID)
    assert first.task_id() == second.task_id() != echo.remote(1).task_id()
    assert first.task_id().hex() == ray.get(first)
    assert isinstance(first.job_id(), ray.JobID)
    assert first.job_id().hex() == ray.get_runtime_context().get_job_id()


@pytest.mark.parametrize(
    "name", ["ActorID", "JobID", "NodeID", "PlacementGroupID", "TaskID", "WorkerID"]
)
def test_ids_are_values(name):
    kind = getattr(ray, name)
    binary = bytes(range(kind.size()))

    value = kind(binary)

    assert (value.binary(), value.hex()) == (binary, binary.hex())
    assert repr(value) == f"{name}({binary.hex()})"
    assert len({value, kind.from_hex(binary.hex()), pickle.loads(pickle.dumps(value))}) == 1
    assert value != kind.nil()
    assert kind.nil().is_nil()
    assert not value.is_nil()
    with pytest.raises(ValueError, match=str(kind.size())):
        kind(b"x")
