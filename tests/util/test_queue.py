import asyncio
import queue

import pytest

import localray as ray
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
