import operator
import os

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback

import localray as ray
from localray.util.dask import disable_dask_on_ray, enable_dask_on_ray, ray_dask_get
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


def test_a_plain_graph_gives_results_in_the_shape_of_its_keys():
    graph = {
        "x": 1,
        "y": ray.put(2),
        "z": (operator.add, "x", "y"),
        "w": (sum, ["z", "z"]),
        "v": "w",
    }

    assert ray_dask_get(graph, "v") == 6
    assert ray_dask_get(graph, [["x", "y"], "z"]) == ((1, 2), 3)
    assert ray.get(ray_dask_get(graph, "z", ray_persist=True)) == 3


def test_collections_compute_persist_and_report_to_callbacks():
    source, finished = np.arange(40_000.0).reshape(200, 200), []
    array = da.from_array(source, chunks=100)

    with enable_dask_on_ray(), Callback(posttask=lambda key, *_: finished.append(key)):
        kept = (array + array.T).persist()
        total, means = dask.compute(kept.sum(), kept.mean(axis=0))

    assert total == 2 * source.sum()
    assert np.allclose(means, (source + source.T).mean(axis=0))
    assert len(finished) > 8


def test_chunks_that_persist_in_the_store_can_be_computed_on():
    with enable_dask_on_ray():
        kept = (da.ones(10, chunks=5) + 1).persist(ray_persist=True)

        assert {type(chunk) for chunk in kept.dask.values()} == {ray.ObjectRef}
        assert kept.sum().compute() == 20


def test_it_can_be_switched_on_and_off():
    with dask.config.set(scheduler=None):
        enable_dask_on_ray()
        assert dask.delayed(os.getpid)().compute() != os.getpid()
        disable_dask_on_ray()
        assert dask.delayed(os.getpid)().compute() == os.getpid()


def test_options_come_from_the_call_and_from_annotations():
    cpus = dask.delayed(lambda: ray.get_runtime_context().get_assigned_resources()["CPU"])
    with dask.annotate(ray_remote_args={"num_cpus": 2}):
        annotated = cpus()

    options = {"scheduler": ray_dask_get, "ray_remote_args": {"num_cpus": 0.5}}
    assert dask.compute(cpus(), annotated, optimize_graph=False, **options) == (0.5, 2)


def test_an_error_is_raised_once_and_cancels_the_rest(gate, capfd):
    def fail():
        gate.wait_for_arrivals()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        ray_dask_get({"slow": (gate.pass_through,), "bad": (fail,)}, ["slow", "bad"])

    wait_until(lambda: ray.available_resources().get("CPU") == 2, "the other task has ended")
    ray.shutdown()
    assert "Unhandled" not in capfd.readouterr().err
