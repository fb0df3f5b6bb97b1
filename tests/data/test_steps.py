"""The steps that handle each block by itself, the plans made of them, and what a Dataset tells."""

import asyncio
import random
import sys
from copy import copy

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import localray as ray
from localray import data
from localray.data import blocks, optimizer
from localray.data.block import BlockAccessor
from localray.data.context import DataContext
from localray.data.execution import monitor
from localray.data.expressions import col
from localray.data.flow import Flow, Head, Transform, Work
from localray.data.plan import Node


def ids(dataset):
    return [row["id"] for row in dataset.take_all()]


class Letters(Node):
    """A source that gives only the columns that it is asked for."""

    def __init__(self, wanted=None):
        vars(self)["table"] = blocks.keep(
            pa.table({"a": range(9), "b": range(9, 0, -1), "c": [1, None, 3] * 3}), wanted
        )

    def __str__(self):
        return f"Letters({', '.join(self.table.column_names)})"

    def schema(self):
        return self.table.schema

    def push_columns(self, wanted):
        return Letters(wanted)

    def lower(self):
        return Flow(str(self), lambda run: [Work(lambda: [self.table])])


def evaluate(node):
    """Run a plan of localray's own steps in this process."""
    flow = node.lower()
    (block,) = flow.work(None)[0].make()
    for step in flow.steps:
        if isinstance(step, Head):
            block = block.slice(0, step.rows)
        elif isinstance(step, Transform):
            (block,) = step.apply(iter([block]))
    return block


def test_the_optimizer_never_changes_a_result():
    for seed in range(300):
        draw = random.Random(seed)
        dataset = data.Dataset(Letters())
        for _ in range(6):
            names = dataset.columns()
            one, other = draw.choice(names), draw.choice(names)
            new = draw.choice([name for name in "abcdefghij" if name not in names])
            dataset = draw.choice(
                [
                    dataset.select_columns(draw.sample(names, draw.randint(1, len(names)))),
                    dataset.drop_columns([one]) if len(names) > 1 else dataset,
                    dataset.rename_columns({one: new}),
                    dataset.rename_columns({one: other, other: one}),
                    dataset.with_column(draw.choice([new, other]), col(one) + 1),
                    dataset.filter(expr=(col(one) > 1) & (col(other) < 9)),
                    dataset.limit(draw.randint(3, 9)),
                ]
            )

        result = evaluate(optimizer.optimize(dataset._node, dataset.context))

        assert result.equals(evaluate(dataset._node)), (seed, dataset)
        assert result.schema == dataset.schema().base_schema, (seed, dataset)


def test_explain_shows_what_reaches_the_source(capsys):
    dataset = data.Dataset(Letters()).with_column("d", col("c") * 2).rename_columns({"a": "x"})

    dataset.filter(expr="x > 3").select_columns("b").map(copy).limit(2).explain()

    _, optimized, physical = (it.splitlines()[1:] for it in capsys.readouterr().out.split("\n\n"))
    kinds = [line.strip(" +-").partition("(")[0] for line in optimized]
    assert kinds == ["Limit", "map", "Limit", "Select", "Rename", "Filter", "Letters"]
    assert optimized[-1].endswith("Letters(a, b)")
    assert physical[0] == "Tasks[map(copy)], to 2 rows"
    assert len(physical) == 2


def test_steps_over_rows_and_columns(runtime):
    numbers = data.range(6, override_num_blocks=2)

    def twice(row):
        yield from [row, row]

    assert ids(numbers.flat_map(twice).limit(5)) == [0, 0, 1, 1, 2]
    assert ids(numbers.flat_map(lambda row: [row] * (row["id"] == 4))) == [4]
    wide = (
        numbers.add_column("a", lambda frame: frame["id"] * 2)
        .add_column("b", lambda batch: -batch["id"], batch_format="numpy")
        .add_column("c", lambda frame: "same")
        .with_columns({"d": col("a") + 1})
    )
    assert wide.filter(expr=col("d") == 5).take() == [
        {"id": 2, "a": 4, "b": -2, "c": "same", "d": 5}
    ]
    assert wide.drop_columns(["a", "c"]).rename_columns(["x", "y", "z"]).columns() == [
        "x",
        "y",
        "z",
    ]
    assert wide.filter(expr="b < -1").count() == 4
    assert ids(numbers.limit(2).union(numbers.filter(expr="id > 4"), wide.limit(1))) == [0, 1, 5, 0]
    assert numbers.limit(0).take() == []
    bare = numbers.drop_columns("id")
    assert bare.map(copy).take() == list(bare.iter_rows()) == [{}] * 6
    assert list(map(len, bare.iter_batches(batch_size=2, batch_format="pyarrow"))) == [2, 2, 2]
    assert numbers.take_batch(4)["id"].tolist() == [0, 1, 2, 3]
    for wrong in (
        wide.select_columns("z"),
        wide.drop_columns("z"),
        numbers.rename_columns({"z": "y"}),
    ):
        with pytest.raises(ValueError, match="no column 'z'"):
            wrong.take()
    with pytest.raises(ValueError, match="list of dicts"):
        numbers.flat_map(copy).count()
    with pytest.raises(RuntimeError, match="StopIteration"):
        numbers.map(lambda row: next(iter(()))).count()

    many = data.range(1000, override_num_blocks=5)
    sample = many.random_sample(0.2, seed=1)
    assert ids(sample) == ids(sample) != ids(many.random_sample(0.2, seed=2))
    assert 100 < sample.count() == len(ids(sample)) < 300
    first, second = (many.random_sample(0.2, seed=data.RandomSeedConfig(1)) for _ in range(2))
    assert [ids(first), ids(first)] == [one := ids(second), other := ids(second)]
    assert one != other
    for source in many, many.map_batches(copy):
        mixed = ids(source.randomize_block_order(seed=3))
        assert mixed[::200] == [200 * n for n in np.random.default_rng(3).permutation(5)]
        assert sorted(mixed) == list(range(1000))


def test_async_functions_overlap_and_keep_the_order(runtime):
    class Pairs:
        """A call for an even row ends only after the call for the next has begun."""

        def __init__(self):
            self.events = {}

        async def __call__(self, row):
            event = self.events.setdefault(row["id"] // 2, asyncio.Event())
            event.set() if row["id"] % 2 else await asyncio.wait_for(event.wait(), 60)
            return row

    async def twice(batch):
        yield batch
        yield batch

    async def count_to(row):
        for n in range(row["id"]):
            yield {"id": n}

    numbers = data.range(100, override_num_blocks=1)

    assert ids(numbers.map(Pairs, concurrency=1)) == list(range(100))
    assert ids(numbers.limit(3).map_batches(twice, batch_size=2)) == [0, 1, 0, 1, 2, 2]
    assert ids(numbers.limit(40).flat_map(count_to)) == [n for m in range(40) for n in range(m)]


def test_splits(runtime):
    rows = data.from_items([{"id": n, "odd": n % 2} for n in range(10)], override_num_blocks=4)

    def sizes(parts):
        assert [n for part in parts for n in ids(part)] == list(range(sum(map(count, parts))))
        return list(map(count, parts))

    count = data.Dataset.count
    assert sizes(rows.split(3)) == [4, 3, 3]
    assert sizes(rows.split(3, equal=True)) == [3, 3, 3]
    assert sizes(parts := rows.split_at_indices([2, 2, 20])) == [2, 0, 8, 0]
    assert parts[1].columns() == ["id", "odd"]
    assert sizes(rows.split_proportionately([0.25, 0.01])) == [1, 1, 8]
    assert sizes(rows.train_test_split(0.25)) == sizes(rows.train_test_split(3)) == [7, 3]
    assert ids(rows.train_test_split(0.4, stratify="odd")[1]) == [6, 7, 8, 9]
    with pytest.raises(ValueError, match="non-empty"):
        rows.limit(1).split_proportionately([0.5])


def test_a_dataset_describes_itself(runtime, gate, capsys):
    numbers = data.range(100, override_num_blocks=4)
    mapped = numbers.map(lambda row: {"x": gate.arrive() * 0.5, "image": np.zeros((2, 3))})

    assert repr(numbers) == "Dataset(num_rows=100, schema={id: int64})"
    assert repr(mapped).startswith("Dataset(num_rows=?, input_schema={id: int64})\nmap(<lambda>)")
    assert (mapped.schema(fetch_if_missing=False), mapped.stats()) == (None, "")
    assert (numbers.count(), numbers.size_bytes(), numbers.num_blocks()) == (100, 800, 4)
    assert mapped.schema().names == mapped.columns() == ["x", "image"]
    assert len(gate.arrivals()) == 1
    assert "image   tensor(shape=(2, 3), dtype=double)" in repr(mapped.schema())

    kept = mapped.materialize()
    assert repr(kept).startswith(
        "MaterializedDataset(num_blocks=4, num_rows=100, schema={x: double"
    )
    assert kept.size_bytes() == 100 * 56
    assert "range(100)->map(<lambda>): 4 tasks executed, 4 blocks produced" in kept.stats()
    assert "* map(<lambda>): " in kept.stats()
    bundle, _ = kept.split_at_indices([30])[0].iter_internal_ref_bundles()
    assert len(ray.get(bundle.block_refs[0])) == bundle.num_rows() == 25
    numbers.show(2)
    assert capsys.readouterr().out == "{'id': 0}\n{'id': 1}\n"


def test_bad_rows_are_skipped_up_to_a_limit(runtime, caplog):
    numbers = data.range(40, override_num_blocks=2)
    handled = []
    numbers.context.max_bad_rows, numbers.context.on_bad_input = 4, handled.append
    good = [n for n in range(40) if n % 10]

    def check(row):
        return {**row, "inverse": 1 / (row["id"] % 10)}

    def check_all(batch):
        return pd.DataFrame([check({"id": int(n)}) for n in batch["id"]])

    for dataset in (
        numbers.map(check),
        numbers.filter(check),
        numbers.flat_map(lambda row: [check(row)]),
        numbers.map_batches(check_all, batch_size=16),
    ):
        handled.clear()
        assert ids(dataset) == good
        assert sorted(bad.value["id"] for bad in dataset.bad_inputs()) == [0, 10, 20, 30]
        assert handled == dataset.bad_inputs()
        assert isinstance(handled[0].error, ZeroDivisionError)
        assert "Skipped: 4 bad rows" in dataset.stats()
    assert caplog.text.count("Skipped 4 bad rows") == 4
    assert ids(numbers.map(check).limit(2)) == [1, 2]

    numbers.context.max_bad_rows = 3
    with pytest.raises(RuntimeError, match="max_bad_rows=3"):
        numbers.map(check).count()
    numbers.context.max_bad_rows, numbers.context.max_errored_blocks = 0, 1
    assert ids(numbers.map(lambda row: 1 / row["id"] and row)) == list(range(20, 40))
    assert DataContext.get_current().max_errored_blocks == 0


def test_progress_is_one_line_with_one_switch(runtime, monkeypatch, capsys):
    for name in ("_DELAY", "_REDRAW_PERIOD", "_LOG_PERIOD"):
        monkeypatch.setattr(monitor, name, 0)
    numbers = data.range(1000, override_num_blocks=2)

    numbers.materialize()
    in_log = capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    numbers.materialize()
    on_screen = capsys.readouterr().err
    numbers.context.enable_progress_bars = False
    numbers.materialize()

    assert in_log.endswith("2 tasks done, 1,000 rows (7.8 KiB) from range(1000)\n")
    assert "\r" not in in_log
    assert on_screen.count("\n") == 1 < on_screen.count("\r")
    assert capsys.readouterr().err == ""


def test_a_block_accessor_reads_tables_and_frames():
    accessor = BlockAccessor.for_block(pd.DataFrame({"x": [1, 2, 6], "y": ["a", "b", None]}))

    assert (accessor.num_rows(), accessor.get_metadata().num_rows) == (3, 3)
    assert accessor.to_numpy("x").tolist() == [1, 2, 6]
    assert accessor.slice(1, 2).to_pylist() == [{"x": 2, "y": "b"}]
    assert (accessor.sum("x", True), accessor.count("y", ignore_nulls=True)) == (9, 2)
    assert accessor.sum_of_squared_diffs_from_mean("x", True, mean=2) == pytest.approx(17)


def test_a_loop_may_add_hundreds_of_steps(runtime):
    wide = long = data.range(2, override_num_blocks=1)
    for number in range(500):
        wide = wide.with_column(f"c{number}", col("id") + number)
    for _ in range(150):
        long = long.map(lambda row: {"id": row["id"] + 1})

    assert wide.with_column("id", col("c499") * 2).take(1)[0]["id"] == 998
    assert long.take_all() == [{"id": 150}, {"id": 151}]
