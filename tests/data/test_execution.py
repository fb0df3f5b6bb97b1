"""Where and when a Dataset's work runs."""

import os
import signal
from copy import copy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import localray as ray
from localray import data
from localray.cluster_utils import Cluster
from localray.data import planning
from localray.data.compute import Compute
from localray.exceptions import ActorDiedError, RayActorError
from tests.support import wait_for_exit, wait_until

MIB = 2**20


class Tagger:
    """Holds its first batch until `together` actors have one."""

    def __init__(self, gate, together=1):
        self.gate, self.together, self.calls = gate, together, 0

    def __call__(self, batch):
        if not self.calls:
            self.gate.arrive()
            self.gate.wait_for_arrivals(self.together)
        self.calls += 1
        return {**batch, "pid": [os.getpid()] * len(batch["id"])}


def test_work_runs_only_when_asked_for_and_not_far_ahead(runtime, gate):
    noted = data.range(50, override_num_blocks=50).filter(lambda _: gate.arrive())
    batches = iter(noted.iter_batches(batch_size=1))
    assert gate.arrivals() == []

    assert next(batches)["id"] == [0]
    assert len(gate.arrivals()) <= 24  # Later calls may overtake the first.
    assert len(list(batches)) == 49

    kept = noted.materialize()
    assert kept.count() == len(kept.take_all()) == 50
    assert len(gate.arrivals()) == 100


def test_take_ends_the_work_that_it_does_not_need(runtime, gate):
    def stuck_after_first(row):
        if row["id"] == 2:
            gate.pass_through()
        if row["id"] == 1:
            gate.wait_for_arrivals()
        return row["id"] > 0

    numbers = data.range(100, override_num_blocks=100)
    assert numbers.filter(stuck_after_first).take(1) == [{"id": 1}]

    wait_until(lambda: ray.available_resources().get("CPU") == 2, "the CPUs are free")
    assert data.range(3).map(lambda row: row).count() == 3


def test_concurrency_and_resource_limits_bound_the_tasks(runtime, tmp_path):
    def alone(batch):
        (tmp_path / "busy").mkdir()
        np.sort(np.random.default_rng().random(10**5))
        (tmp_path / "busy").rmdir()
        return batch

    numbers = data.range(100)
    assert numbers.map_batches(alone, concurrency=1).count() == 100
    numbers.context.execution_options.resource_limits = data.ExecutionResources(cpu=1)
    assert numbers.map_batches(alone).count() == 100


@pytest.mark.parametrize(
    ("options", "actors"),
    [
        ({"concurrency": 2, "num_cpus": 1}, 2),  # They take every CPU from the tasks around them.
        ({"compute": data.ActorPoolStrategy(min_size=1, max_size=3)}, 3),
    ],
)
def test_a_class_runs_on_a_pool_that_ends_with_the_pass(runtime, gate, options, actors):
    dataset = data.range(100).map_batches(
        Tagger, fn_constructor_args=[gate], fn_constructor_kwargs={"together": actors}, **options
    )

    rows = dataset.map(lambda row: row).take_all()

    assert [row["id"] for row in rows] == list(range(100))
    assert sorted({row["pid"] for row in rows}) == sorted(gate.arrivals())
    assert len(gate.arrivals()) == actors
    for pid in gate.arrivals():
        wait_for_exit(pid)


def test_a_pool_survives_crashes_but_not_a_failing_constructor(runtime, gate):
    class Crashes:
        def __call__(self, row):
            if row["id"] % 4 == 3 and gate.arrive() % 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return row

    class Broken(Crashes):
        def __init__(self):
            raise OSError("no such model")

    class Doomed(Crashes):
        def __init__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    numbers = data.range(16, override_num_blocks=4)
    one_by_one = data.ActorPoolStrategy(size=1, max_tasks_in_flight_per_actor=1)
    assert numbers.map(Crashes, compute=one_by_one).take() == numbers.take()
    with pytest.raises(RayActorError):
        numbers.map(Doomed, max_restarts=1).count()
    with pytest.raises(ActorDiedError, match="no such model"):
        data.range(20).map(Broken).count()


def test_an_abandoned_pass_ends_its_pool_and_may_outlive_the_runtime(runtime, gate):
    dataset = data.range(100).map_batches(Tagger, fn_constructor_args=[gate], concurrency=1)
    for _ in dataset.iter_batches(batch_size=1):
        break
    wait_for_exit(gate.arrivals()[0])

    batches = iter(dataset.iter_batches(batch_size=1))
    next(batches)
    ray.shutdown()
    batches.close()


@pytest.mark.init(object_store_memory=100 * MIB)
def test_more_data_than_the_store_holds_streams_through_without_spilling(runtime, leak_check):
    def on_disk():
        return sum(path.stat().st_size for path in leak_check.temp.rglob("*") if path.is_file())

    wide = data.range(100, override_num_blocks=100).map(
        lambda row: {"x": np.full(4 * MIB, row["id"], np.uint8)}
    )
    seen = []
    for batch in wide.map_batches(lambda b: {"x": b["x"] + 1}, batch_size=1).iter_batches(
        batch_size=1
    ):
        seen.append(batch["x"][0, -1])
        assert on_disk() < MIB

    assert seen == list(range(1, 101))


def test_a_large_parquet_file_is_read_by_row_groups(runtime, tmp_path):
    values = np.random.default_rng(0).random(3 * 10**6)
    pq.write_table(pa.table({"x": values}), tmp_path / "a.parquet", row_group_size=500_000)

    batches = data.read_parquet(tmp_path, override_num_blocks=1).iter_batches(batch_size=None)

    parts = [batch["x"] for batch in batches]
    assert len(parts) > 1
    assert np.array_equal(np.concatenate(parts), values)


def test_a_large_csv_file_is_parsed_in_pieces(runtime, tmp_path):
    with open(tmp_path / "a.csv", "w") as file:
        file.write("id;text\n")
        file.writelines(f'{n};"{"x" * 1000}\n"\n' for n in range(36_000))

    batches = data.read_csv(tmp_path, override_num_blocks=1).iter_batches(batch_size=None)

    parts = [batch["id"].tolist() for batch in batches]
    assert len(parts) == 3
    assert [n for part in parts for n in part] == list(range(36_000))


def test_growing_pools_leave_room_for_each_other_and_for_tasks():
    def stage(function, **options):
        return planning.Stage(["step"], Compute.of(function, None, None, options))

    stages = [stage(len, num_cpus=2), stage(Tagger, num_cpus=1), stage(Tagger, num_cpus=2)]
    on_gpus = stage(Tagger, num_gpus=0.5)

    planning.share(stages, {"CPU": 13})
    planning.share([on_gpus], {"CPU": 1, "GPU": 2})

    assert [each.most_actors for each in stages] == [0, 5, 3]
    assert on_gpus.most_actors == 4


@pytest.mark.init(object_store_memory=100 * MIB)
def test_steps_that_expand_their_rows_pause_and_leave_the_cpus_to_others(runtime, gate):
    def expand(row):
        for _ in range(60):
            gate.arrive()
            yield {"x": np.zeros(MIB, np.uint8)}

    numbers = data.range(4, override_num_blocks=4)
    numbers.context.target_max_block_size = 2 * MIB
    numbers.context.execution_options.resource_limits = data.ExecutionResources(
        object_store_memory=8 * MIB
    )
    wide = numbers.flat_map(expand).map_batches(copy, batch_size=1)

    for count, _ in enumerate(wide.iter_rows()):
        assert len(gate.arrivals()) - count < 50
        if count == 5:
            assert ray.get(ray.remote(num_cpus=2)(lambda: "ran").remote()) == "ran"
    assert count == 239


def test_cpus_that_are_taken_for_good_hold_nothing_up(runtime):
    class Holder:
        def __call__(self, row):
            return row

    numbers = data.range(40, override_num_blocks=40)
    rows = iter(numbers.iter_rows())
    next(rows)
    group = ray.util.placement_group([{"CPU": 2}])
    ray.get(group.ready())

    assert len(list(rows)) == 39
    assert numbers.limit(3).map(Holder, num_cpus=1, concurrency=1).count() == 3


def test_cpus_that_are_free_only_on_different_nodes_hold_nothing_up():
    with Cluster() as cluster:
        for _ in range(2):
            cluster.add_node(num_cpus=2)
        cluster.connect()
        ray.get(ray.util.placement_group([{"CPU": 1}] * 2, strategy="STRICT_SPREAD").ready())

        assert data.range(3, override_num_blocks=1).map(copy, num_cpus=2).count() == 3


def test_a_pool_whose_cpus_are_taken_after_it_was_planned_starts_without(runtime, monkeypatch):
    class Holder:
        def __call__(self, row):
            return row

    def share_and_lose(*args, share=planning.share, **options):
        ray.get(ray.util.placement_group([{"CPU": 2}]).ready())
        return share(*args, **options)

    monkeypatch.setattr(planning, "share", share_and_lose)

    assert data.range(3).map(Holder, num_cpus=1, concurrency=1).count() == 3


@pytest.mark.init(num_cpus=1)
def test_a_task_or_a_trial_that_holds_the_only_cpu_can_loop_over_batches(runtime):
    def total(dataset):
        return sum(batch["id"].sum() for batch in dataset.iter_batches())

    numbers = data.range(10).map(lambda row: row)
    group = ray.util.placement_group([{"CPU": 1}])
    inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0, True)

    assert ray.get(ray.remote(scheduling_strategy=inside)(total).remote(numbers)) == 45
    ray.util.remove_placement_group(group)
    assert ray.get(ray.remote(total).remote(numbers)) == 45


def test_a_model_is_cleaned_up_before_the_pass_returns(runtime, tmp_path):
    class Model:
        def __call__(self, row):
            return row

        def __ray_shutdown__(self):
            (tmp_path / "shutdown").touch()

        def __del__(self):
            (tmp_path / "del").touch()

    for consume in data.Dataset.count, lambda dataset: next(iter(dataset.iter_rows())):
        consume(data.range(2).map(Model, concurrency=1))

        (tmp_path / "shutdown").unlink()
        (tmp_path / "del").unlink()


@pytest.mark.init(num_gpus=2)
def test_a_pool_on_gpus_overlaps_with_the_steps_before_it(runtime, gate):
    class Model:
        def __call__(self, batch):
            gate.arrive()
            gate.wait_for_arrivals(2)
            return {"gpu": [os.environ["CUDA_VISIBLE_DEVICES"]]}

    def decode(row):
        if row["id"] == 5:
            gate.wait_for_arrivals()
        return row

    labels = data.range(6).map(decode).map_batches(Model, batch_size=1, num_gpus=1)

    assert len({row["gpu"] for row in labels.take_all()}) == 2


def test_an_error_that_is_caught_is_not_also_printed(runtime, capfd):
    with pytest.raises(KeyError):
        data.range(8).map(lambda row: row["typo"]).take_all()
    data.range(1).materialize()
    ray.shutdown()

    assert "Unhandled error" not in capfd.readouterr().err


def test_a_task_that_crashes_between_two_blocks_loses_no_row(runtime, gate):
    def crash_once(batch):
        for n in batch["id"]:
            if n == 3 and gate.arrive() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            yield {"id": [n]}

    numbers = data.range(6, override_num_blocks=1)
    numbers.context.target_max_block_size = 8

    assert numbers.map_batches(crash_once).take_all() == numbers.take_all()


def test_a_lost_node_costs_no_row():
    class Widen:
        def __call__(self, batch):
            for n in range(8):  # So many blocks that each call pauses.
                yield {"id": batch["id"] * 8 + n, "pad": np.zeros((1, 2**18), np.uint8)}

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0})
    try:
        doomed = cluster.add_node(num_cpus=2, resources={"model": 1})
        ray.init(cluster.address)
        numbers = data.range(3, override_num_blocks=3)
        numbers.context.target_max_block_size = 2**19
        numbers.context.execution_options.resource_limits = data.ExecutionResources(
            object_store_memory=2 * MIB
        )
        wide = numbers.map_batches(Widen, resources={"model": 1}, concurrency=1)
        seen = []
        for row in wide.map_batches(copy, batch_size=2).iter_rows():
            seen.append(row["id"])
            if len(seen) == 1:
                cluster.add_node(num_cpus=2, resources={"model": 1})
                cluster.remove_node(doomed)

        assert seen == list(range(24))
    finally:
        ray.shutdown()
        cluster.shutdown()
