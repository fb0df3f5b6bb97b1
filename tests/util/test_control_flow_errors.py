"""An exception that Python takes for an order must not steer the caller of the task that raised."""

import asyncio
import pickle

import joblib
import pyarrow
import pytest

import localray as ray
from localray import data
from localray.exceptions import GetTimeoutError, RayTaskError, _restore_task_error
from localray.util import ActorPool, Executor, as_completed
from localray.util.joblib import register_ray
from localray.util.multiprocessing import Pool

pyarrow.enable_signal_handlers(False)  # Their pipe stays open, and would count as a leak.


class Exhausted(StopIteration):
    pass


STOPS = [StopIteration, StopAsyncIteration, Exhausted]
ORDERS = [*STOPS, asyncio.CancelledError]


def throw(kind):
    raise kind("mine")


def yield_and_throw(kind):
    yield
    throw(kind)


@ray.remote(num_cpus=0)
class Thrower:
    def throw(self, kind):
        throw(kind)


async def awaited(awaitable):
    return await awaitable()


@pytest.mark.parametrize("local_mode", [False, True])
def test_every_way_to_read_a_ref_raises_a_runtime_error(local_mode):
    ray.init("local", num_cpus=1, local_mode=local_mode)
    task = ray.remote(throw)
    starts = [
        task.remote,
        lambda kind: task.remote(task.remote(kind)),
        lambda kind: ray.remote(lambda: ray.get(task.remote(kind))).remote(),
    ]
    readers = [
        lambda ref: list(map(ray.get, [ref])),
        lambda ref: list(as_completed([ref])),
        lambda ref: ref.future().result(),
        lambda ref: asyncio.run(awaited(lambda: ref)),
        lambda ref: asyncio.run(awaited(ref.as_future)),
    ]

    for kind in ORDERS:
        for ref in (start(kind) for start in starts):
            for read in readers:
                with pytest.raises(RuntimeError, match="mine") as raised:
                    read(ref)
                assert isinstance(raised.value, RayTaskError)
                assert not isinstance(raised.value, kind)
                assert type(raised.value.cause) is kind


def test_an_actor_may_be_an_iterator(runtime):
    actor = Thrower.remote()

    for kind in STOPS:
        with pytest.raises(kind, match="mine"):
            ray.get(actor.throw.remote(kind))
    for kind in StopIteration, asyncio.CancelledError:
        ref = actor.throw.remote(kind)
        for awaitable in ref.as_future, lambda ref=ref: ref:
            with pytest.raises(RuntimeError):
                asyncio.run(awaited(awaitable))


def test_a_generator_and_an_actor_pool_do_not_end_early(runtime):
    for kind in STOPS:
        with pytest.raises(RuntimeError, match="mine"):
            list(map(ray.get, ray.remote(yield_and_throw).remote(kind)))
    pool = ActorPool([Thrower.remote()])
    with pytest.raises(RuntimeError):
        list(pool.map(lambda actor, kind: actor.throw.remote(kind), [StopIteration]))


def test_pools_joblib_and_data_do_not_end_early(runtime):
    def through_joblib(kind):
        with joblib.parallel_config(backend="ray"):
            joblib.Parallel(2)([joblib.delayed(throw)(kind)])

    def through_an_actor_of_data(kind):
        class Step:
            def __call__(self, batch):
                throw(kind)

        data.range(1).map_batches(Step, concurrency=1).take_all()

    register_ray()
    with Pool(1) as pool, Executor(1) as executor:
        calls = [
            lambda kind: pool.apply(throw, [kind]),
            lambda kind: list(pool.imap(throw, [kind])),
            lambda kind: executor.submit(throw, kind).result(),
            lambda kind: list(executor.map(throw, [kind])),
            through_joblib,
            lambda kind: data.range(1).filter(lambda _: throw(kind)).take_all(),
        ]
        for kind in STOPS:
            for call in calls:
                with pytest.raises(RuntimeError, match=kind.__name__):
                    list(map(call, [kind]))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(map(through_an_actor_of_data, [StopIteration]))


@pytest.mark.parametrize("kind", ORDERS)
def test_a_stored_error_opens_as_a_runtime_error(kind):
    stored = _restore_task_error("f", "its traceback", kind("mine"), "ray::f()", True)

    for error in stored, pickle.loads(pickle.dumps(stored)):
        assert isinstance(error, RuntimeError) and not isinstance(error, kind)
        assert type(error.cause) is kind
        assert str(error).startswith("ray::f()\nits traceback\nTo handle this")


def test_a_timeout_keeps_its_class_and_shows_that_it_is_the_tasks(runtime):
    for kind in TimeoutError, GetTimeoutError:
        with pytest.raises(kind) as raised:
            ray.get(ray.remote(throw).remote(kind), timeout=60)
        assert isinstance(raised.value, RayTaskError)
