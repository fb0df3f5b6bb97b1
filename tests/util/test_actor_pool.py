import pytest

import localray as ray
from localray.util import ActorPool

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
class Runner:
    def run(self, function):
        return function()


def run(actor, function):
    return actor.run.remote(function)


def returning(values):
    return [lambda value=value: value for value in values]


def test_map_keeps_order_and_discards_earlier_results():
    pool = ActorPool([Runner.remote(), Runner.remote()])
    pool.submit(run, lambda: "earlier")

    assert list(pool.map(run, returning(range(20)))) == list(range(20))
    assert sorted(pool.map_unordered(run, returning(range(20)))) == list(range(20))
    assert not pool.has_next()
    with pytest.raises(StopIteration):
        pool.get_next()


def test_other_actors_keep_working_behind_a_slow_call(gate):
    pool = ActorPool([Runner.remote(), Runner.remote()])

    results = pool.map(run, [gate.pass_through, *returning([1, 2]), gate.open])

    assert list(results) == [None, 1, 2, None]


def test_a_timeout_keeps_the_call_unless_told_to_ignore_it(gate):
    pool = ActorPool([Runner.remote(), Runner.remote()])
    for function in gate.pass_through, lambda: "quick":
        pool.submit(run, function)
    assert not pool.has_free()
    assert pool.get_next_unordered() == "quick"

    for collect in pool.get_next, pool.get_next_unordered:
        with pytest.raises(TimeoutError):
            collect(timeout=0.01)
    assert pool.has_next()
    with pytest.raises(TimeoutError, match="ignored"):
        pool.get_next(timeout=0, ignore_if_timedout=True)
    assert not pool.has_next()
    gate.open()


def test_an_error_costs_no_actor_and_actors_come_and_go():
    actor = Runner.remote()
    pool = ActorPool([actor])
    with pytest.raises(ValueError, match="already belongs"):
        pool.push(actor)
    with pytest.raises(TypeError, match="must return one ObjectRef"):
        pool.submit(lambda actor, value: value, 1)
    pool.submit(run, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pool.get_next()

    assert (pool.pop_idle(), pool.pop_idle()) == (actor, None)
    pool.submit(run, lambda: "late")
    with pytest.raises(RuntimeError, match="no actor"):
        pool.get_next()
    pool.push(actor)
    assert pool.get_next() == "late"
