"""Feeding loops: batches, tensors, and splits for several consumers."""

import math
from copy import copy

import numpy as np
import pytest

import localray as ray
from localray import data
from localray.data.collate_fn import ArrowBatchCollateFn
from localray.data.flow import Span
from localray.data.iteration import splitting
from localray.data.iteration.splitting import deal
from tests.support import wait_until


@ray.remote(num_cpus=1)
class Trainer:
    def epochs(self, shard, count, **options):
        return [
            [batch["id"].tolist() for batch in shard.iter_batches(**options)] for _ in range(count)
        ]


def flat(batches):
    return [n for batch in batches for n in batch]


@pytest.mark.parametrize("equal", [False, True])
def test_a_deal_is_even_and_loses_no_row_that_it_could_give(equal):
    random = np.random.default_rng(0)
    for _ in range(200):
        n, lengths = int(random.integers(1, 5)), random.integers(0, 9, random.integers(0, 9))
        spans = [Span(block, 0, int(rows)) for block, rows in enumerate(lengths)]

        shares = [flat(own) for own in zip(*deal(spans, n, equal), strict=True)]

        rows = [[(it.ref, row) for it in own for row in range(it.start, it.stop)] for own in shares]
        total = sum(lengths) - equal * (sum(lengths) % n)
        assert len(set(flat(rows))) == len(flat(rows)) == total
        assert max(map(len, rows)) - min(map(len, rows)) <= (not equal)


def test_batches_are_whole_across_blocks_of_any_length(runtime):
    numbers = data.from_items([{"id": n} for n in range(600)], override_num_blocks=1)
    first, *others = numbers.split_at_indices([1, 2, 2, 9, 580])
    iterator = first.union(*others).iterator()

    for size in 1, 7, 600, 601:
        expected = [list(range(600))[start : start + size] for start in range(0, 600, size)]
        for prefetch in 0, 2:
            batches = iterator.iter_batches(batch_size=size, prefetch_batches=prefetch)
            assert [batch["id"].tolist() for batch in batches] == expected
    assert list(iterator.iter_rows()) == iterator.materialize().take_all() == numbers.take_all()
    gap = data.from_items([1, 2, 3, None], override_num_blocks=1).iter_batches(batch_size=2)
    assert [batch["item"].dtype for batch in gap] == [np.int64, np.float64]
    with pytest.raises(ZeroDivisionError):
        list(numbers.map(lambda row: 1 / 0).iter_batches())


def test_trainers_that_hold_every_cpu_get_equal_shares_in_each_epoch(runtime):
    trainers = [Trainer.remote() for _ in range(2)]
    numbers = data.range(101, override_num_blocks=7).map_batches(copy)
    options = {"batch_size": 8, "local_shuffle_buffer_size": 16, "local_shuffle_seed": 1}

    def train(dataset, **options):
        pairs = zip(trainers, dataset.streaming_split(2, equal=True), strict=True)
        return ray.get([trainer.epochs.remote(shard, 2, **options) for trainer, shard in pairs])

    (left, left_again), (right, right_again) = train(numbers, **options)

    assert (left, right) == (left_again, right_again)
    assert len(left) == len(right) == 7
    assert sorted(flat(left + right)) == list(range(100)) != flat(left + right)
    assert train(data.range(1)) == [[[], []], [[], []]]
    with pytest.raises(ZeroDivisionError):
        train(numbers.map(lambda row: 1 / 0))


def test_splits_may_be_read_in_turn_and_left_early(runtime):
    left, right = data.range(9, override_num_blocks=4).streaming_split(2)

    for shard in left, right:
        for _ in shard.iter_batches(batch_size=1):
            break
    rows = [[row["id"] for row in shard.iter_rows()] for shard in (left, right)]

    assert sorted(flat(rows)) == list(range(9))
    assert list(map(len, rows)) == [5, 4]
    assert "4 tasks executed" in right.stats()
    assert left.schema().names == ["id"]


def test_leaving_a_loop_ends_the_work_that_its_thread_waits_for(runtime, gate):
    numbers = data.range(2, override_num_blocks=2)

    for _ in numbers.filter(lambda row: not row["id"] or gate.pass_through()).iter_batches(
        batch_size=1
    ):
        gate.wait_for_arrivals()
        break

    wait_until(lambda: ray.available_resources().get("CPU") == 2, "the CPUs are free")


def test_torch_batches(runtime):
    torch = pytest.importorskip("torch")
    rows = data.from_items(
        [{"id": n, "x": np.ones((2, 2)), "l": [n, n], "s": "a"} for n in range(5)]
    )
    numeric = rows.drop_columns("s")

    first, last = numeric.iter_torch_batches(batch_size=3, dtypes={"x": torch.float16})
    first["id"] += 1

    assert (first["x"].dtype, first["x"].shape) == (torch.float16, (3, 2, 2))
    assert (first["id"].tolist(), last["l"].tolist()) == ([1, 2, 3], [[3, 3], [4, 4]])
    (on_device,) = numeric.iter_torch_batches(device="meta")
    assert on_device["id"].device.type == "meta"
    assert list(rows.iter_torch_batches(collate_fn=lambda batch: "".join(batch["s"]))) == ["aaaaa"]

    class Shape(ArrowBatchCollateFn):
        def __call__(self, table):
            return torch.tensor(table.shape)

    assert [it.tolist() for it in rows.iter_torch_batches(collate_fn=Shape())] == [[5, 4]]
    with pytest.raises(TypeError, match="column 's' cannot become a tensor"):
        list(rows.iter_torch_batches())


def test_nobody_waits_for_a_consumer_that_has_died(runtime, monkeypatch, caplog):
    monkeypatch.setattr(splitting, "_PATIENCE", math.inf)
    monkeypatch.setattr(splitting, "_LAG_BYTES", 0)
    coordinator = splitting.Coordinator(data.range(16, override_num_blocks=16), 2, True)
    victim = Trainer.options(num_cpus=0).remote()
    process = ray.get(
        victim.__ray_call__.remote(lambda _: ray.get_runtime_context().get_worker_id())
    )
    me = ray.get_runtime_context().get_worker_id()

    def read(split):
        epoch = coordinator.begin(split, me)
        shares = iter(lambda: coordinator.take(split, epoch), None)
        ids = [id for share in shares for span in share for id in span.fetch()["id"].to_pylist()]
        coordinator.leave(split, epoch)
        return ids

    coordinator.take(1, coordinator.begin(1, process))
    ray.kill(victim)

    assert read(0) == read(0) == list(range(0, 16, 2))
    assert read(1) == list(range(1, 16, 2))
    assert caplog.text.count("The process that read split 1 has died") == 1
