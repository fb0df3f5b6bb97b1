"""What Ray Data does too. These tests also run on Ray, which keeps no order of rows."""

import numpy as np
import pytest

from localray import data
from localray.data.aggregate import Count, Sum
from localray.data.expressions import col
from localray.data.preprocessors import MinMaxScaler


def ordered(dataset, *columns):
    return sorted(tuple(row[name] for name in columns) for row in dataset.take_all())


def test_steps_transform_rows_and_batches(runtime):
    class Add:
        def __init__(self, amount):
            self.amount = amount

        def __call__(self, batch):
            return {**batch, "more": batch["twice"] + self.amount}

    dataset = (
        data.range(10)
        .filter(expr=col("id") < 3)
        .flat_map(lambda row: [row] * int(row["id"]))
        .with_column("twice", col("id") * 2)
        .map_batches(Add, fn_constructor_args=[5], compute=data.ActorPoolStrategy(size=1))
        .rename_columns({"id": "n"})
        .materialize()
    )

    assert ordered(dataset, "n", "twice", "more") == [(1, 2, 7), (2, 4, 9), (2, 4, 9)]
    assert (dataset.count(), dataset.columns()) == (3, ["n", "twice", "more"])


def test_rows_are_sorted_grouped_and_summed(runtime):
    dataset = data.from_items([{"kind": "ab"[n % 2], "n": n} for n in range(7)])

    groups = dataset.groupby("kind").aggregate(Count(), Sum("n"))

    assert ordered(groups, "kind", "count()", "sum(n)") == [("a", 4, 12), ("b", 3, 9)]
    assert [row["n"] for row in dataset.sort("n", descending=True).take(3)] == [6, 5, 4]
    assert (dataset.sum("n"), dataset.mean("n")) == (21, 3)


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_what_is_written_is_read_back(runtime, tmp_path, kind):
    rows = [(1, 0.5, 'a, "b"'), (2, 1.5, "é")]
    dataset = data.from_items([dict(zip("nxs", row, strict=True)) for row in rows])

    getattr(dataset, f"write_{kind}")(str(tmp_path / "out"))

    assert ordered(getattr(data, f"read_{kind}")(str(tmp_path / "out")), *"nxs") == rows


def test_tensors_come_in_batches(runtime):
    batches = data.range_tensor(5, shape=(2, 3)).iter_batches(batch_size=2)

    arrays = [batch["data"] for batch in batches]

    assert [array.shape for array in arrays] == [(2, 2, 3), (2, 2, 3), (1, 2, 3)]
    assert np.concatenate(arrays).sum() == 60


def test_a_preprocessor_learns_from_one_dataset_and_transforms_another(runtime):
    scaler = MinMaxScaler(["id"]).fit(data.range(5))

    assert ordered(scaler.transform(data.range(3)), "id") == [(0,), (0.25,), (0.5,)]
