"""`@serve.batch`. Most of it needs only an event loop."""

import asyncio
import gc
import weakref
from functools import wraps

import pytest
import uvloop

from localray import serve
from localray.serve import batch_runs
from localray.serve.context import RequestContext, current_request
from localray.serve.exceptions import RayServeException
from tests.support import PATIENCE

uvloop.new_event_loop().close()  # The first loop of a process opens a pipe for good.

NEVER = 3600  # As a timeout, it leaves only full batches.


def on_a_loop(test):
    @wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), PATIENCE))

    return run


async def outcomes(*calls):
    return await asyncio.gather(*calls, return_exceptions=True)


async def read(stream):
    return [item async for item in stream]


async def turns():
    """Let everything run that waits for no timer."""
    for _ in range(10):
        await asyncio.sleep(0)


def sizes(**options):
    """A batched function that tells each call which batch it was in."""

    @serve.batch(**options)
    async def batch_of(items):
        return [items] * len(items)

    return batch_of


@on_a_loop
async def test_a_full_batch_starts_at_once_and_the_rest_after_the_timeout():
    batch_of = sizes(max_batch_size=2, batch_wait_timeout_s=0.01)

    assert await outcomes(*map(batch_of, "abc")) == [["a", "b"], ["a", "b"], ["c"]]

    batch_of.set_batch_wait_timeout_s(NEVER)
    batch_of.set_max_batch_size(3)
    assert await outcomes(*map(batch_of, "abc")) == [["a", "b", "c"]] * 3


@on_a_loop
async def test_with_no_timeout_the_calls_of_one_turn_share_a_batch():
    assert await outcomes(*map(sizes(batch_wait_timeout_s=0), "ab")) == [["a", "b"]] * 2


@on_a_loop
async def test_each_argument_becomes_a_list_and_other_forms_of_call_go_apart():
    @serve.batch(max_batch_size=2, batch_wait_timeout_s=0)
    async def pair(a, b=None):
        return [(a, b)] * len(a)

    first, second, short, wrong, empty = await outcomes(
        pair(1, 2), pair(b=4, a=3), pair(5), pair(6, 7, 8), pair()
    )

    assert first == second == ([1, 3], [2, 4])
    assert short == ([5], None)
    assert isinstance(wrong, TypeError) and isinstance(empty, TypeError)


@on_a_loop
async def test_instances_have_batches_of_their_own_and_are_not_kept_alive():
    class Model:
        @serve.batch
        async def predict(self, items):
            return [(id(self), len(items))] * len(items)

    one, other = Model(), Model()
    answers = await outcomes(one.predict(0), other.predict(0), one.predict(0))
    assert answers == [(id(one), 2), (id(other), 1), (id(one), 2)]

    survivor = weakref.ref(one)
    del one
    await turns()
    gc.collect()
    assert survivor() is None


@on_a_loop
async def test_only_so_many_batches_run_at_once_and_those_that_wait_fill_up():
    started, release = [], asyncio.Event()

    @serve.batch(max_batch_size=2, max_concurrent_batches=2, batch_wait_timeout_s=0)
    async def slow(items):
        started.append(items)
        await release.wait()
        return items

    calls = []
    for number in range(5):
        calls.append(asyncio.create_task(slow(number)))
        while len(started) < min(2, len(calls)):
            await asyncio.sleep(0)
    await turns()
    assert started == [[0], [1]]

    release.set()
    assert await outcomes(*calls) == [0, 1, 2, 3, 4]
    assert started == [[0], [1], [2, 3], [4]]


@on_a_loop
async def test_a_bad_request_fails_only_itself():
    attempts = []

    @serve.batch(max_batch_size=8, batch_wait_timeout_s=NEVER)
    async def invert(numbers):
        attempts.append(numbers[:])
        return [8 / number for number in numbers]

    bad, *good = await outcomes(*map(invert, range(8)))

    assert isinstance(bad, ZeroDivisionError)
    assert good == [8 / number for number in range(1, 8)]
    assert list(map(len, attempts)) == [8, 4, 2, 1, 1, 2, 4]


@on_a_loop
async def test_an_exception_among_the_results_is_a_value_as_on_ray():
    error = ValueError()

    @serve.batch
    async def judge(items):
        return [error]

    assert await judge(1) is error


@pytest.mark.parametrize(("results", "phrase"), [([1], "1 results for 2"), (None, "a NoneType")])
@on_a_loop
async def test_results_that_do_not_match_the_items_fail_the_batch(results, phrase):
    @serve.batch
    async def careless(items):
        return results

    for error in await outcomes(careless(1), careless(2)):
        assert isinstance(error, RayServeException) and phrase in str(error)


@on_a_loop
async def test_callers_that_leave_spoil_nothing_for_the_others():
    started, release = [], asyncio.Event()

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=NEVER)
    async def slow(items):
        started.append(items)
        await release.wait()
        return items

    calls = [asyncio.create_task(slow(number)) for number in range(5)]
    await turns()
    calls[0].cancel()  # It is running.
    calls[2].cancel()  # It is waiting.
    await turns()
    release.set()

    assert await outcomes(calls[1], *calls[3:]) == [1, 3, 4]
    assert started == [[0, 1], [3, 4]]


@on_a_loop
async def test_a_function_that_is_cancelled_fails_its_batch_and_no_later_one():
    @serve.batch
    async def fragile(items):
        if "cancel" in items:
            raise asyncio.CancelledError
        return items

    with pytest.raises(RayServeException, match="ended with CancelledError"):
        await fragile("cancel")
    assert await fragile("fine") == "fine"


@on_a_loop
async def test_batches_are_measured_by_batch_size_fn():
    batch_of = sizes(max_batch_size=10, batch_size_fn=sum)

    *fitting, large, unmeasurable = await outcomes(*map(batch_of, [4, 5, 3, 2, 11, "x"]))

    assert fitting == [[4, 5], [4, 5], [3, 2], [3, 2]]
    assert "greater than max_batch_size" in str(large)
    assert isinstance(unmeasurable, TypeError)


@on_a_loop
async def test_items_that_cannot_be_measured_together_go_alone(caplog):
    batch_of = sizes(batch_size_fn=lambda items: len(sorted(items)))

    assert await outcomes(batch_of(1), batch_of("a")) == [[1], ["a"]]
    assert "batch_size_fn failed" in caplog.text


@on_a_loop
async def test_a_batch_is_for_one_model():
    @serve.batch
    async def predict(items):
        return [(serve.get_multiplexed_model_id(), items)] * len(items)

    async def request(model, item):
        current_request.set(RequestContext(multiplexed_model_id=model))
        return await predict(item)

    answers = await outcomes(request("a", 1), request("b", 2), request("a", 3))

    assert answers == [("a", [1, 3]), ("b", [2]), ("a", [1, 3])]


@serve.batch(max_batch_size=3)
async def count_to(limits):
    for number in range(max(limits)):
        if number == 5:
            raise OverflowError
        yield [number if number < limit else StopIteration for limit in limits]


@on_a_loop
async def test_streams_end_one_by_one_and_a_bad_one_fails_only_itself():
    short, bad, long = await outcomes(*(read(count_to(limit)) for limit in (1, "x", 3)))

    assert (short, long) == ([0], [0, 1, 2])
    assert isinstance(bad, TypeError)


@on_a_loop
async def test_an_error_in_mid_stream_follows_the_items_and_spares_those_that_have_ended():
    items = []

    async def read_until_it_fails():
        async for item in count_to(9):
            items.append(item)

    short, error = await outcomes(read(count_to(2)), read_until_it_fails())

    assert (short, items) == ([0, 1], [0, 1, 2, 3, 4])
    assert isinstance(error, OverflowError)


@on_a_loop
async def test_a_generator_is_closed_when_its_last_reader_has_left():
    closed = asyncio.Event()

    @serve.batch
    async def endless(items):
        try:
            while True:
                yield items
        finally:
            closed.set()

    one, other = endless(1), endless(2)
    assert await outcomes(anext(one), anext(other)) == [1, 2]
    await one.aclose()
    await turns()
    assert not closed.is_set()

    await other.aclose()
    await closed.wait()


@on_a_loop
async def test_a_reader_that_stalls_is_left_behind(monkeypatch):
    monkeypatch.setattr(batch_runs, "MOST_UNREAD", 5)
    monkeypatch.setattr(batch_runs, "READER_PATIENCE", 0.01)

    @serve.batch
    async def fifty(items):
        for number in range(50):
            yield [number] * len(items)

    stalled = fifty("stalled")
    assert await outcomes(anext(stalled), read(fifty("eager"))) == [0, list(range(50))]

    with pytest.raises(RayServeException, match="went on without it"):
        await read(stalled)


@pytest.mark.parametrize(
    ("mistake", "error", "phrase"),
    [
        (lambda: serve.batch(max_batch_size=0), ValueError, "max_batch_size must be"),
        (lambda: serve.batch(max_batch_size=1.5), TypeError, "max_batch_size must be"),
        (lambda: serve.batch(batch_wait_timeout_s=-1), ValueError, "batch_wait_timeout_s must"),
        (lambda: serve.batch(batch_wait_timeout_s="1"), TypeError, "batch_wait_timeout_s must"),
        (lambda: serve.batch(max_concurrent_batches=0), ValueError, "max_concurrent_batches must"),
        (lambda: serve.batch(batch_size_fn=3), TypeError, "must be a callable"),
        (lambda: serve.batch(lambda items: items), TypeError, "must be 'async def'"),
        (lambda: serve.batch(8), TypeError, "Give its options by name"),
        (lambda: count_to.set_max_batch_size(0), ValueError, "max_batch_size must be"),
    ],
)
def test_a_mistake_is_named(mistake, error, phrase):
    with pytest.raises(error, match=phrase):
        mistake()


def test_a_replica_admits_enough_requests_to_fill_its_batches(runtime):
    @serve.deployment
    class Model:
        def reconfigure(self, size):
            self.__call__.set_max_batch_size(size)

        @serve.batch(max_batch_size=12, batch_wait_timeout_s=NEVER)
        async def __call__(self, items):
            return [len(items)] * len(items)

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=NEVER)
        async def spell(self, words):
            for letters in zip(*words, strict=True):
                yield letters

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Caller:
        def __init__(self, inner):
            self.inner = inner

        async def __call__(self, item):
            return await self.inner.remote(item)

    serve.start(proxy_location="Disabled")
    model = serve.run(Model.bind())

    def batch_sizes(count):
        responses = [model.remote(number) for number in range(count)]
        return {response.result(timeout_s=PATIENCE) for response in responses}

    assert batch_sizes(24) == {12}
    model.reconfigure.remote(30).result()
    assert batch_sizes(30) == {30}
    model = serve.run(Caller.bind(Caller.bind(Model.bind())))
    assert batch_sizes(24) == {12}
    model = serve.get_deployment_handle("Model", "default")
    streams = [model.spell.options(stream=True).remote(word) for word in ("cat", "dog")]
    assert list(map("".join, streams)) == ["cat", "dog"]
