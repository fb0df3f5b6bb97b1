import os

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed

import localray as ray
from localray.util.joblib import register_ray
from tests.support import wait_until


@pytest.fixture(autouse=True)
def backend(runtime):
    register_ray()
    with joblib.parallel_config(backend="ray", n_jobs=-1):
        yield


def test_calls_run_as_tasks_with_their_options():
    def held(number):
        return number, ray.get_runtime_context().get_assigned_resources()

    assert joblib.effective_n_jobs(-1) == 2
    assert Parallel()(map(delayed(held), range(200))) == [(n, {"CPU": 1}) for n in range(200)]
    with joblib.parallel_config("ray", n_jobs=2, ray_remote_args={"num_cpus": 0.5}):
        assert Parallel()([delayed(held)(0)]) == [(0, {"CPU": 0.5})]


def test_a_large_array_is_stored_once_in_each_call(monkeypatch):
    def look(data, small):
        small += 1
        return data["large"][0], data["large"].flags.writeable

    stored, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: stored.append(value.nbytes) or put(value))
    large = np.zeros(200_000)

    with Parallel(batch_size=1) as parallel:
        for value in 1, 2:
            large[0] = value
            calls = (delayed(look)({"large": large}, np.zeros(3)) for _ in range(10))
            assert parallel(calls) == [(value, False)] * 10

    assert stored == [large.nbytes] * 2
    assert Parallel(mmap_mode="c")([delayed(look)({"large": large}, 0)]) == [(2, True)]


def test_a_write_to_a_memmap_is_not_lost_in_silence(tmp_path):
    output = np.memmap(tmp_path / "output", mode="w+", shape=4)

    with pytest.raises(ValueError, match="read-only"):
        Parallel()([delayed(np.copyto)(output, 1)])


def test_an_error_keeps_its_class_and_cancels_the_other_calls(gate):
    def fail():
        gate.wait_for_arrivals()
        raise KeyError("mine")

    with pytest.raises(KeyError) as raised:
        Parallel()([delayed(gate.pass_through)(), delayed(fail)()])

    assert type(raised.value) is KeyError
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "the other call has ended")


def test_one_parallel_can_feed_another():
    inner = Parallel(return_as="generator")(delayed(abs)(-n) for n in range(100))

    assert Parallel()(map(delayed(str), inner)) == list(map(str, range(100)))


def test_tasks_that_hold_every_cpu_can_use_it(gate):
    @ray.remote
    def outer():
        gate.arrive()
        gate.wait_for_arrivals(2)
        register_ray()
        return Parallel(2, backend="ray")(map(delayed(abs), [-1, -2]))

    assert ray.get([outer.remote(), outer.remote()]) == [[1, 2], [1, 2]]


def test_scikit_learn_fits_in_workers():
    from sklearn.dummy import DummyRegressor
    from sklearn.model_selection import GridSearchCV

    data = np.ones((30, 2)), np.ones(30)
    search = GridSearchCV(
        DummyRegressor(strategy="constant"),
        {"constant": [0, 1, 2]},
        scoring=lambda model, x, y: {"fit": -abs(model.predict(x) - y).sum(), "pid": os.getpid()},
        refit="fit",
        n_jobs=-1,
    ).fit(*data)

    assert search.best_params_ == {"constant": 1}
    assert os.getpid() not in search.cv_results_["split0_test_pid"]
