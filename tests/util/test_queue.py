import asyncio
import contextlib
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import localray as ray
from localray.client.submission import Submitter
from localray.util.queue import Empty, Full, Queue
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


def wait_for_getters(shared, count):
    def waiting():
        return ray.get(shared.actor.__ray_call__.remote(lambda actor: len(actor._getters)))

    wait_until(lambda: waiting() == count, f"{count} getters wait")


def test_it_keeps_order_and_its_limit():
    shared = Queue(maxsize=3)
    assert (shared.empty(), shared.full()) == (True, False)
    for refused in shared.get_nowait, lambda: shared.get(timeout=0.01):
        with pytest.raises(Empty):
            refused()

    shared.put(None)
    with pytest.raises(Full, match="Cannot add 3 items to queue of size 1"):
        shared.put_nowait_batch("abc")
    shared.put_nowait_batch("ab")
    assert (len(shared), shared.qsize(), shared.full()) == (3, 3, True)
    for refused in lambda: shared.put_nowait(1), lambda: shared.put(1, timeout=0.01):
        with pytest.raises(queue.Full):
            refused()

    with pytest.raises(Empty, match="Cannot get 4 items"):
        shared.get_nowait_batch(4)
    assert (shared.get(), shared.get_nowait_batch(2), shared.size()) == (None, ["a", "b"], 0)
    with pytest.raises(ValueError, match="non-negative"):
        shared.get(timeout=-1)


def test_tasks_pass_each_item_once_through_a_small_queue():
    @ray.remote
    def produce(shared, start):
        for number in range(start, start + 50):
            shared.put(number)

    @ray.remote
    def consume(shared):
        return [shared.get() for _ in range(50)]

    shared = Queue(2)
    consumers = [consume.remote(shared) for _ in range(2)]
    ray.get([produce.remote(shared, start) for start in (0, 50)])

    first, second = ray.get(consumers)
    assert sorted(first + second) == list(range(100))


def test_any_number_of_getters_are_served_in_turn():
    async def main():
        getters = asyncio.gather(*(shared.get_async() for _ in range(1200)))
        await asyncio.to_thread(wait_for_getters, shared, 1200)
        await shared.put_async(0)
        shared.put_nowait_batch(range(1, 1200))
        return await getters

    shared = Queue()
    assert asyncio.run(main()) == list(range(1200))


@pytest.mark.parametrize("was_on_its_way", [False, True])
def test_a_getter_that_gives_up_loses_no_item(was_on_its_way):
    async def main():
        getter = asyncio.ensure_future(shared.get_async())
        await asyncio.to_thread(wait_for_getters, shared, 1)
        if was_on_its_way:
            shared.put("item")
        getter.cancel()
        await asyncio.wait([getter])

    shared = Queue()
    asyncio.run(main())
    if not was_on_its_way:
        shared.put("item")

    assert shared.get(timeout=30) == "item"


def test_a_cancelled_task_stops_waiting():
    shared = Queue()
    getter = ray.remote(lambda: shared.get()).remote()
    wait_for_getters(shared, 1)

    ray.cancel(getter)

    wait_for_getters(shared, 0)
    shared.put("item")
    assert shared.get(timeout=30) == "item"


@pytest.mark.parametrize("force", [False, True])
def test_shutdown_releases_those_who_wait(force):
    shared = Queue()
    getter = ray.remote(lambda shared: shared.get()).remote(shared)
    wait_for_getters(shared, 1)

    shared.shutdown(force=force)

    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(getter)
    with pytest.raises(RuntimeError, match="shut down"):
        shared.put(1)


@ray.remote(num_cpus=0)
class Caller:
    def call(self, function, *args):
        return function(*args)


def count_waiters(shared):
    def count(actor):
        return len(actor._getters) + len(actor._putters)

    return ray.get(shared.actor.__ray_call__.remote(count))


def start_waiter(shared, function, *args):
    before, caller = count_waiters(shared), Caller.remote()
    call = caller.call.remote(function, *args)
    wait_until(lambda: count_waiters(shared) > before, "the caller waits")
    return caller, call


def test_a_killed_getter_takes_no_item_and_the_others_keep_their_turns():
    shared = Queue()
    first, killed, last = (start_waiter(shared, shared.get) for _ in range(3))

    ray.kill(killed[0])
    shared.put_nowait_batch("abc")

    assert ray.get([first[1], last[1]]) == ["a", "b"]
    assert shared.get_nowait() == "c"


def test_a_killed_putter_adds_no_item():
    shared = Queue(1)
    shared.put("old")
    killed, living = (start_waiter(shared, shared.put, item) for item in ("dead", "alive"))

    ray.kill(killed[0])

    assert [shared.get(), shared.get(), shared.size()] == ["old", "alive", 0]
    assert ray.get(living[1]) is None


def test_a_dead_waiter_leaves_though_nothing_else_happens():
    shared = Queue()
    caller, _ = start_waiter(shared, shared.get)

    ray.kill(caller)

    wait_for_getters(shared, 0)


@pytest.mark.parametrize("had_an_item", [False, True])
def test_a_call_that_is_read_after_its_callers_death_takes_no_item(gate, had_an_item):
    shared, caller = Queue(), Caller.remote()
    ray.get(caller.call.remote(shared.size))
    if had_an_item:
        shared.put("item")
    busy = shared.actor.__ray_call__.remote(lambda _: gate.pass_through())
    gate.wait_for_arrivals()
    ray.get(caller.call.remote(lambda: bool(shared.actor.get.remote(None, b"ticket"))))

    ray.kill(caller)
    gate.open()
    ray.get(busy)
    if not had_an_item:
        shared.put("item")

    assert shared.get_nowait() == "item"


def test_getters_that_are_cancelled_together_leave_the_items_in_order():
    async def main():
        getters = [asyncio.ensure_future(shared.get_async()) for _ in range(5)]
        await asyncio.to_thread(wait_for_getters, shared, 5)
        shared.put_nowait_batch(range(8))
        for getter in getters:
            getter.cancel()
        await asyncio.wait(getters)
        return [await shared.get_async(block=False) for _ in range(8)]

    shared = Queue()
    assert asyncio.run(main()) == list(range(8))


def test_a_consumer_that_keeps_giving_up_still_gets_every_item_in_order():
    async def main():
        received = []
        for number in range(200):
            getter = asyncio.ensure_future(shared.get_async())
            for _ in range(1 + number % 4):
                await asyncio.sleep(0)
            getter.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                received.append(await getter)
        return received

    shared = Queue()
    shared.put_nowait_batch(range(200))
    received = asyncio.run(main())

    assert received + shared.get_nowait_batch(shared.size()) == list(range(200))


@pytest.mark.parametrize("item", [lambda: "late", lambda: [ray.put("late")]], ids=["plain", "ref"])
def test_a_put_that_was_cancelled_adds_nothing(item):
    async def main():
        putter = asyncio.ensure_future(shared.put_async(item()))
        await asyncio.sleep(0)
        putter.cancel()
        await asyncio.wait([putter])

    shared = Queue(1)
    shared.put("old")
    asyncio.run(main())

    assert shared.get() == "old"
    with pytest.raises(Empty):
        shared.get(timeout=0.1)


def test_ctrl_c_in_get_loses_no_item():
    def interrupt():
        wait_for_getters(shared, 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    shared = Queue()
    with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
        thread.submit(interrupt)
        shared.get()
    shared.put_nowait_batch("ab")

    assert ray.get(Caller.remote().call.remote(shared.get_nowait_batch, 2)) == ["a", "b"]


def test_a_get_that_is_interrupted_just_after_its_call_is_sent_takes_no_item(monkeypatch):
    queue, submit = Queue(), Submitter.submit
    queue.put("item")

    def submit_and_interrupt(*args):
        monkeypatch.setattr(Submitter, "submit", submit)
        task = submit(*args)
        signal.raise_signal(signal.SIGINT)
        return task

    monkeypatch.setattr(Submitter, "submit", submit_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        queue.get()

    assert queue.get(timeout=30) == "item"
