"""What published libraries ask of Ray beyond its manual. compatibility/ runs the libraries."""

import asyncio
import collections.abc
import json
import queue

import pandas as pd
import pyarrow
import pytest

import localray as ray
from localray import data, tune
from localray.compat.private_worker import global_worker
from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support import PATIENCE, run_driver

pyarrow.enable_signal_handlers(False)  # Their pipe stays open, and would count as a leak.


@ray.remote
def count_to(limit):
    yield from range(limit)


def test_modins_way_of_starting_works_under_the_alias(tmp_path):
    source = """
        import localray.compat

        localray.compat.install()

        import ray
        from ray._private.services import get_node_ip_address

        ray.init("local", num_cpus=1, _redis_password=ray.ray_constants.REDIS_DEFAULT_PASSWORD)
        assert get_node_ip_address() == ray.nodes()[0]["NodeManagerAddress"]
        assert ray.ray_constants is ray._private.ray_constants
    """
    run_driver(tmp_path, source)


def test_frames_go_into_a_dataset_and_out_of_it_as_refs(runtime):
    frames = [pd.DataFrame({"x": [1, 2]}), pd.DataFrame({"x": [3]})]
    dataset = data.from_pandas_refs([ray.put(frame) for frame in frames])

    assert dataset.count() == 3
    assert [list(frame.x) for frame in ray.get(dataset.to_pandas_refs())] == [[1, 2], [3]]
    assert data.from_pandas_refs(ray.put(frames[1])).take_all() == [{"x": 3}]
    with pytest.raises(TypeError, match="use from_pandas"):
        data.from_pandas_refs(frames)
    with pytest.raises(TypeError, match="DataFrame, but got int"):
        data.from_pandas_refs(ray.put(1))


def test_a_refs_callback_gets_its_value_or_its_error(runtime):
    invert, outcomes = ray.remote(lambda x: 1 / x), queue.SimpleQueue()

    invert.remote(2)._on_completed(outcomes.put)
    assert outcomes.get(timeout=PATIENCE) == 0.5
    invert.remote(0)._on_completed(outcomes.put)
    assert isinstance(outcomes.get(timeout=PATIENCE), ZeroDivisionError)


def test_the_contexts_older_spellings_agree_with_the_newer(runtime):
    @ray.remote(num_cpus=1, runtime_env={"env_vars": {"A": "1"}})
    class Witness:
        def check(self, group):
            context = ray.get_runtime_context()
            assert context.get() == {
                "job_id": ray.JobID.from_hex(context.get_job_id()),
                "node_id": ray.NodeID.from_hex(context.get_node_id()),
                "namespace": context.namespace,
                "task_id": ray.TaskID.from_hex(context.get_task_id()),
                "actor_id": ray.ActorID.from_hex(context.get_actor_id()),
            }
            assert context.current_placement_group_id == group.id
            assert json.loads(context.get_runtime_env_string()) == {"env_vars": {"A": "1"}}
            return context.worker.mode

    group = ray.util.placement_group([{"CPU": 1}])
    witness = Witness.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
    driver = ray.get_runtime_context()

    assert ray.get(witness.check.remote(group)) == 1
    assert driver.worker.mode == global_worker.mode == 0
    assert set(driver.get()) == {"job_id", "node_id", "namespace"}
    assert driver.current_placement_group_id.is_nil()


def test_closing_a_stream_ends_the_reading_and_lets_the_call_finish(runtime):
    stream = count_to.options(_generator_backpressure_num_objects=1).remote(10)
    assert isinstance(stream, collections.abc.Generator)
    assert isinstance(stream, collections.abc.AsyncGenerator)
    with pytest.raises(NotImplementedError, match="not supported"):
        asyncio.run(stream.asend(1))
    assert ray.get(next(stream)) == 0

    asyncio.run(stream.aclose())

    assert stream.is_finished() and not stream.next_ready()
    assert ray.wait([stream], timeout=0)[0] == [stream]
    assert list(stream) == []
    assert ray.get(stream.completed(), timeout=PATIENCE) is None


def test_a_generator_that_delegates_to_a_stream_can_be_closed_and_thrown_into(runtime):
    def relay():
        yield from count_to.remote(3)

    closed, thrown = relay(), relay()
    assert ray.get([next(closed), next(thrown)]) == [0, 0]

    closed.close()
    with pytest.raises(KeyError, match="why"):
        thrown.throw(KeyError("why"))
    with pytest.raises(KeyError, match="why"):
        asyncio.run(count_to.remote(3).athrow(KeyError("why")))


@pytest.mark.parametrize(
    "call",
    [
        lambda filesystem: tune.Checkpoint("path", filesystem),
        lambda filesystem: tune.Result.from_path("path", filesystem),
        lambda filesystem: tune.Tuner.can_restore("path", filesystem),
        lambda filesystem: tune.Tuner.restore("path", print, storage_filesystem=filesystem),
        lambda filesystem: tune.ExperimentAnalysis("path", storage_filesystem=filesystem),
    ],
)
def test_what_is_no_filesystem_is_refused_with_the_remedy(call):
    with pytest.raises(TypeError, match="file system of pyarrow or fsspec"):
        call(object())


def test_a_topology_that_ray_lacks_is_refused():
    with pytest.raises(ValueError, match="only STRICT_PACK"):
        ray.util.placement_group([{"CPU": 1}], topology_strategy={"rack": "PACK"})


def test_the_last_checkpoint_is_that_of_the_best_trial_by_a_given_metric(runtime, tmp_path):
    (content := tmp_path / "content").mkdir()
    (content / "state").touch()

    def train(config):
        tune.report({"loss": config["x"]}, checkpoint=tune.Checkpoint(content))

    space = {"x": tune.grid_search([1, 2])}
    analysis = tune.run(train, config=space, storage_path=tmp_path / "runs", verbose=0)

    for mode, trial in zip(("min", "max"), analysis.trials, strict=True):
        assert analysis.get_last_checkpoint(metric="loss", mode=mode).path == trial.checkpoint.path
