"""While control or the daemon stands still, timeouts hold and event loops run."""

import asyncio
import tracemalloc
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import localray as ray
from localray.exceptions import GetTimeoutError
from localray.util import placement_group
from tests.support import PATIENCE

LARGE = 1_000_000  # Numbers. That is too large for a slab.


def control():
    (process,) = psutil.Process().children()
    return process


def daemon():
    return control().children()[0]


@contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def get(refs):
    return ray.get(refs, timeout=PATIENCE)


@ray.remote
class Plain:
    def lend(self):
        return [ray.put(1)]

    def echo(self, value=None):
        return value

    def total(self, refs):
        return sum(ray.get(refs))


@ray.remote
class Async:
    def __init__(self):
        self.numbers = np.zeros(LARGE)
        self.order = []

    async def ping(self):
        return "pong"

    async def note(self, name, _=None):
        self.order.append(name)
        return self.order

    async def read(self):
        return self.numbers

    async def change(self):
        self.numbers += 1

    async def refs(self):
        return [ray.put(1)]

    async def items(self):
        yield self.numbers
        yield "last"


def started(cls):
    actor = cls.remote()
    get(actor.__ray_ready__.remote())
    return actor


def test_timeouts_hold_for_a_borrowed_ref_and_a_group(runtime):
    owner = started(Plain)
    (borrowed,) = get(owner.lend.remote())

    with suspended(control()):
        with pytest.raises(GetTimeoutError):
            ray.get(borrowed, timeout=0.1)
        assert ray.wait([borrowed], timeout=0) == ([], [borrowed])
        assert not placement_group([{"CPU": 1}]).wait(0.1)

    assert get(borrowed) == 1


def test_an_unconfirmed_ref_holds_back_only_the_calls_that_contain_it(runtime):
    held_up, free = started(Plain), started(Plain)

    with suspended(control()):
        large = ray.put(np.ones(LARGE))
        containing = held_up.echo.remote([large])
        assert get(free.echo.remote("unrelated")) == "unrelated"
        assert not ray.wait([containing], timeout=0.05)[0]

    assert get(get(containing)[0]).sum() == LARGE


def test_small_objects_inside_arguments_need_no_control(runtime):
    actor = started(Plain)

    with suspended(control()):
        assert get(actor.total.remote([ray.put(number) for number in range(10)])) == 45


def test_a_small_object_that_travelled_as_a_copy_can_be_passed_on(runtime):
    first, second = started(Plain), started(Plain)
    original = ray.put(7)
    original.hex()  # From now on its id leads to this very ref.

    returned = first.echo.remote([original])
    ray.wait([returned])
    get(first.echo.remote())

    assert get(second.total.remote(returned)) == 7
    assert get(returned) == [original]


def test_await_leaves_the_loop_running(runtime):
    ref = ray.remote(lambda: np.ones(LARGE)).remote()
    ray.wait([ref])

    async def main():
        with suspended(daemon()):
            reading = asyncio.ensure_future(ref)
            await asyncio.sleep(0.05)
            assert not reading.done()
        return await reading

    assert asyncio.run(main()).sum() == LARGE


def test_an_await_that_times_out_leaves_no_watcher(runtime, gate):
    ref = ray.remote(lambda: gate.pass_through()).remote()

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(ref, 0.01))

    assert not ref._entry.watchers
    gate.open()


def test_an_async_actor_goes_on_while_a_result_is_stored_as_it_was_returned(runtime):
    actor = started(Async)

    with suspended(daemon()):
        numbers = actor.read.remote()
        get(actor.change.remote())
        items = actor.items.remote()
        assert get(actor.ping.remote()) == "pong"

    assert not get(numbers).any()
    assert [np.size(get(item)) for item in items] == [LARGE, 1]


def test_an_async_actor_makes_no_copy_of_a_large_result_while_the_daemon_answers(runtime):
    @ray.remote
    class Traced:
        async def start(self):
            from localray.worker import loop_replies

            loop_replies._SNAPSHOT_RATE = 8 * LARGE / PATIENCE  # However busy the machine is.
            self.numbers = np.arange(LARGE)
            ray.put(self.numbers)  # It imports what storing needs.
            tracemalloc.start()

        async def read(self):
            return self.numbers

        async def peak(self):
            return tracemalloc.get_traced_memory()[1]

    actor = Traced.remote()
    get(actor.start.remote())

    assert np.array_equal(get(actor.read.remote()), np.arange(LARGE))
    assert get(actor.peak.remote()) < 4 * LARGE


def test_an_async_actor_goes_on_while_control_confirms_a_result(runtime):
    actor = started(Async)

    with suspended(control()):
        refs = actor.refs.remote()
        assert get(actor.ping.remote()) == "pong"

    assert get(get(refs)) == [1]


def test_an_async_actor_goes_on_while_arguments_are_fetched_and_keeps_their_order(runtime):
    actor, large = started(Async), ray.put(np.ones(LARGE))
    prober = started(Plain)
    get(prober.__ray_call__.remote(lambda _: ray.get(actor.ping.remote())))

    with suspended(daemon()):
        actor.note.remote("first", large)
        second = actor.note.remote("second")
        assert get(prober.__ray_call__.remote(lambda _: ray.get(actor.ping.remote()))) == "pong"

    assert get(second) == ["first", "second"]
