import itertools

import pytest

import localray as ray
from localray.util import as_completed, map_unordered

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
def invert(number):
    return 1 / number


def test_results_come_as_they_are_ready(gate):
    slow, quick = ray.remote(lambda: gate.pass_through()).remote(), invert.remote(2)
    values, refs = as_completed([slow, quick]), as_completed([slow, quick], yield_obj_refs=True)

    assert (next(values), next(refs)) == (0.5, quick)
    gate.open()
    assert (list(values), list(refs)) == ([None], [slow])
    assert list(as_completed([])) == []


def test_thousands_of_refs_each_come_once():
    refs = [invert.remote(number) for number in range(1, 5001)]

    done = list(as_completed(refs, yield_obj_refs=True))

    assert len(done) == len(refs)
    assert set(done) == set(refs)


@pytest.mark.init(num_cpus=1)
def test_a_task_can_wait_for_its_children_and_for_borrowed_refs():
    @ray.remote
    def parent(borrowed):
        return sorted(as_completed([*borrowed, invert.remote(4)]))

    assert ray.get(parent.remote([ray.put(1), invert.remote(2)])) == [0.25, 0.5, 1]


def test_map_unordered_draws_only_what_backpressure_allows():
    numbers = itertools.count(1)
    results = map_unordered(invert, numbers, backpressure_size=3)

    assert len(set(itertools.islice(results, 10))) == 10
    assert next(numbers) == 13
    assert sorted(map_unordered(invert, [1, 2], backpressure_size=None)) == [0.5, 1]


def test_errors_and_bad_input_are_raised():
    ref = ray.put(1)
    with pytest.raises(ZeroDivisionError):
        list(map_unordered(invert, [1, 0]))
    with pytest.raises(ValueError, match="unique"):
        as_completed([ref, ref])
    with pytest.raises(TypeError, match="Expected an ObjectRef"):
        as_completed([1])
    with pytest.raises(TypeError, match="remote function"):
        map_unordered(abs, [1])
