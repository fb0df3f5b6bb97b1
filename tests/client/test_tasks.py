"""Remote functions: what goes in, what comes out, and the options that shape a call."""

import os

import numpy as np
import pytest

import localray as ray
from localray.remote_function import RemoteFunction
from tests.support import PATIENCE, run_driver, wait_for_exit


@ray.remote
def echo(value):
    return value


@ray.remote
def add(left, right):
    return left + right


@ray.remote
def after(gate, value):
    gate.pass_through()
    return value


@ray.remote
def fibonacci(n):
    return n if n < 2 else sum(ray.get([fibonacci.remote(n - 1), fibonacci.remote(n - 2)]))


def test_a_task_runs_in_another_process(runtime):
    getpid = ray.remote(lambda: os.getpid())

    ref = getpid.remote()

    assert isinstance(getpid, RemoteFunction)
    assert isinstance(ref, ray.ObjectRef)
    assert ray.get(ref) != os.getpid()


def test_values_come_back_with_their_type(runtime):
    values = [None, False, 0, -(2**80), 1.5, 2j, "", "é\ud800", b"", b"\0"]
    values += [(), (1, [2]), {1: {2}}, frozenset("ab"), range(3), "x" * 300_000]

    results = ray.get([echo.remote(value) for value in values])

    assert [(type(r), r) for r in results] == [(type(v), v) for v in values]


def test_every_kind_of_parameter_is_bound(runtime):
    @ray.remote
    def bind(a, /, b, c=3, *rest, d, e=5, **extra):
        return a, b, c, rest, d, e, extra

    assert ray.get(bind.remote(1, d=4, b=2)) == (1, 2, 3, (), 4, 5, {})
    assert ray.get(bind.remote(1, 2, 0, 8, 9, d=4, z=6)) == (1, 2, 0, (8, 9), 4, 5, {"z": 6})


def test_keyword_arguments_may_share_a_name_with_an_option(runtime):
    keywords = {"name": 1, "num_cpus": 2, "num_returns": 3, "args": 4, "kwargs": 5, "self": 6}

    assert ray.get(ray.remote(lambda **given: given).remote(**keywords)) == keywords


def test_arguments_are_copied_at_the_call(runtime, gate):
    items = [1]
    ref = add.remote(items, after.remote(gate, [2]))

    items.append("too late")
    gate.open()

    assert ray.get(ref) == [1, 2]


def test_a_task_that_changes_its_argument_leaves_the_object_alone(runtime):
    @ray.remote
    def grow(items):
        items.append(0)
        return len(items)

    items = ray.put([1, 2])

    assert ray.get([grow.remote(items) for _ in range(10)]) == [3] * 10
    assert ray.get(items) == [1, 2]


def test_refs_as_arguments_are_replaced_by_their_values(runtime):
    shared = echo.remote(4)

    assert ray.get(add.remote(ray.put(1), right=echo.remote(2))) == 3
    assert ray.get(add.remote(shared, shared)) == 8


def test_a_task_waits_for_its_argument_without_holding_up_later_calls(runtime, gate):
    slow = after.remote(gate, 10)
    waiting = [add.remote(slow, n) for n in range(5)]

    assert ray.get(add.remote(1, 2), timeout=PATIENCE) == 3
    assert ray.wait(waiting, timeout=0) == ([], waiting)
    gate.open()
    assert ray.get(waiting) == [10, 11, 12, 13, 14]


def test_a_chain_longer_than_the_recursion_limit_resolves(runtime, gate):
    total = after.remote(gate, 0)
    for _ in range(1500):
        total = add.remote(total, 1)

    gate.open()

    assert ray.get(total) == 1500


def test_a_task_takes_hundreds_of_refs(runtime):
    total = ray.remote(lambda *parts: sum(parts))

    assert ray.get(total.remote(*[echo.remote(n) for n in range(300)])) == sum(range(300))


def test_large_and_small_arguments_mix(runtime):
    large = np.arange(200_000)

    ref = add.remote(add.remote(large, 1), right=ray.put(large))

    assert np.array_equal(ray.get(ref), 2 * large + 1)


def test_refs_inside_an_argument_stay_refs_and_are_not_waited_for(runtime, gate):
    @ray.remote
    def release_and_get(box):
        gate.open()
        return box["refs"][0], ray.get(box["refs"])

    pending = after.remote(gate, "late")

    seen, values = ray.get(release_and_get.remote({"refs": [pending, ray.put("early")]}))

    assert seen == pending
    assert values == ["late", "early"]


def test_a_returned_ref_is_not_unwrapped(runtime):
    @ray.remote
    def delegate():
        return add.remote(1, 2)

    inner = ray.get(delegate.remote())
    passed_on = ray.get(echo.remote(delegate.remote()))

    assert isinstance(inner, ray.ObjectRef)
    assert ray.get([inner, passed_on]) == [3, 3]


def test_refs_inside_a_result_may_still_be_pending(runtime, gate):
    @ray.remote
    def scatter():
        return {"put": ray.put(1), "pending": after.remote(gate, 2)}

    refs = ray.get(scatter.remote())
    total = add.remote(refs["put"], refs["pending"])
    gate.open()

    assert ray.get(total) == 3


def test_several_returns_are_separate_objects(runtime):
    @ray.remote(num_returns=3)
    def split():
        return 1, np.ones(100_000), None

    small, large, nothing = refs = split.remote()

    assert isinstance(refs, list)
    assert ray.get(nothing) is None
    assert ray.get(add.remote(small, large)).sum() == 200_000


def test_a_single_return_keeps_its_tuple(runtime):
    assert ray.get(echo.options(num_returns=1).remote((1,))) == (1,)


def test_a_task_with_zero_returns_gives_no_ref_and_still_runs(runtime, gate):
    assert ray.remote(num_returns=0)(lambda: gate.arrive()).remote() is None

    assert len(gate.wait_for_arrivals()) == 1


def test_a_task_runs_though_its_ref_is_dropped(runtime, new_gate):
    argument, ran = new_gate(), new_gate()
    ray.remote(lambda _: ran.arrive()).remote(after.remote(argument, None))

    argument.open()

    assert len(ran.wait_for_arrivals()) == 1


def test_the_wrong_number_of_results_fails_every_return(runtime):
    first, second = echo.options(num_returns=2).remote((1, 2, 3))

    for ref in first, second:
        with pytest.raises(ValueError, match="returned 3 objects, but num_returns=2"):
            ray.get(ref)
    with pytest.raises(TypeError):
        ray.get(echo.options(num_returns=2).remote(1))


def test_a_task_may_call_itself_and_block_on_the_result(runtime):
    assert ray.get(fibonacci.remote(5)) == 5


def test_closures_with_the_same_code_keep_their_own_values(runtime):
    def multiplier(factor):
        return ray.remote(lambda value: value * factor)

    assert ray.get([multiplier(factor).remote(10) for factor in range(4)]) == [0, 10, 20, 30]


def test_a_closure_may_capture_a_ref(runtime):
    def make_reader():
        ref = ray.put("captured")
        return ray.remote(lambda: ray.get(ref))

    read = make_reader()

    assert ray.get([read.remote() for _ in range(4)]) == ["captured"] * 4


def test_lambdas_and_local_classes_travel_both_ways(runtime):
    class Box:
        def __init__(self, content):
            self.content = content

    @ray.remote
    def compose(box):
        return Box(lambda value: box.content(value) + 1)

    result = ray.get(compose.remote(Box(lambda value: value * 2)))

    assert isinstance(result, Box)
    assert result.content(5) == 11


def test_remote_functions_can_be_passed_to_tasks_and_made_in_them(runtime):
    @ray.remote
    def apply(function):
        negate = ray.remote(lambda value: -value)
        return ray.get(negate.remote(function.remote(1, 2)))

    assert ray.get(apply.remote(add)) == -3


def test_options_override_the_decorator_for_those_calls_only(runtime):
    @ray.remote(num_cpus=0.5, num_returns=2)
    def cpus():
        return ray.get_runtime_context().get_assigned_resources()["CPU"], None

    wide = cpus.options(num_cpus=2)

    assert [ray.get(f.remote()[0]) for f in (wide, cpus, wide)] == [2, 0.5, 2]


def test_harmless_options_are_accepted(runtime):
    for options in (
        {},
        {"name": "greeting", "enable_task_events": False},
        {"scheduling_strategy": "DEFAULT"},
        {"scheduling_strategy": "SPREAD"},
        {"num_cpus": None, "num_gpus": 0, "memory": None, "resources": {}, "runtime_env": None},
    ):
        assert ray.get(echo.options(**options).remote(options)) == options


def test_workers_are_reused(runtime):
    getpid = ray.remote(lambda: os.getpid())

    assert len(set(ray.get([getpid.remote() for _ in range(200)]))) <= 4


@pytest.mark.parametrize("max_calls", [1, 3])
def test_max_calls_ends_the_worker_without_costing_a_retry(runtime, max_calls):
    getpid = ray.remote(max_calls=max_calls, max_retries=0)(lambda: os.getpid())

    pids = ray.get([getpid.remote() for _ in range(8)])

    busiest = max(pids, key=pids.count)
    assert pids.count(busiest) == max_calls
    wait_for_exit(busiest)


def test_max_calls_counts_a_call_that_raises(runtime, gate):
    @ray.remote(max_calls=1)
    def fail():
        gate.arrive()
        raise KeyError("spoilt")

    with pytest.raises(KeyError):
        ray.get(fail.remote())

    wait_for_exit(gate.arrivals()[0])


def test_a_worker_past_max_calls_sees_its_own_tasks_through(runtime, gate):
    @ray.remote(max_calls=1, num_cpus=2)
    def delegate():
        return add.remote(after.remote(gate, 1), 2)

    inner = ray.get(delegate.remote())
    gate.wait_for_arrivals()
    gate.open()

    assert ray.get(inner) == 3


def test_the_first_remote_call_starts_the_runtime(tmp_path):
    stdout, _ = run_driver(
        tmp_path,
        """
        import localray as ray

        double = ray.remote(lambda value: 2 * value).options(name="double")
        before = ray.is_initialized()
        ref = double.remote(21)
        print(before, ray.is_initialized(), ray.get(ref))
        """,
    )

    assert "False True 42" in stdout


def test_options_that_are_given_again_are_checked_and_applied_again(runtime):
    pair = ray.remote(lambda: (1, 2))

    for _ in range(2):
        assert ray.get(pair.options(num_returns=1).remote()) == (1, 2)
        assert ray.get(pair.options(num_returns=2).remote()) == [1, 2]
        with pytest.raises((TypeError, ValueError), match="num_returns"):
            pair.options(num_returns=2.0)


def test_the_closures_of_one_definition_keep_their_own_values_and_defaults(runtime):
    def adder(amount):
        return lambda number: number + amount

    with_default = adder(5)
    with_default.__defaults__ = (1,)

    assert ray.get([ray.remote(adder(n)).remote(10) for n in range(50)]) == list(range(10, 60))
    assert ray.get(ray.remote(with_default).remote()) == 6
    with pytest.raises(TypeError, match="number"):
        ray.remote(adder(1)).remote()
