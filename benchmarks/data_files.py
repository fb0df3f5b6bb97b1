"""The files that the `data` suite reads, and the right answers for them.

Whoever needs a set first makes it, under the directory in `BENCHMARK_DATA`. The answers come from
pandas, which is none of the engines under comparison.
"""

import datetime
import json
import math
import os
import subprocess
from collections.abc import Callable, Iterable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workload import check

DIRECTORY = "BENCHMARK_DATA"
EVENTS, KEYS, CATEGORIES, FILES = 8_000_000, 500_000, 20, 8
IMAGES, IMAGE_SIZE = 4_000, 224
Q1_LAST_DAY = datetime.date(1998, 9, 2)
Q3_DAY = datetime.date(1995, 3, 15)
Q6_DAYS = datetime.date(1994, 1, 1), datetime.date(1995, 1, 1)

Answers = dict[str, Any]


class Files:
    def __init__(self, make: Callable[[Path, float], Answers], scale: float) -> None:
        self.path = Path(os.environ[DIRECTORY], f"{make.__name__}-{scale:g}")
        saved = self.path / "answers.json"
        if not saved.exists():
            self.path.mkdir(parents=True, exist_ok=True)
            saved.write_text(json.dumps(make(self.path, scale)))
        self.answers: Answers = json.loads(saved.read_text())

    def __getitem__(self, name: str) -> str:
        return str(self.path / name)

    def check(self, question: str, rows: Iterable[Iterable[Any]], times: int = 1) -> None:
        """Sums differ in their last digits with the order of adding. `times` multiplies numbers."""
        actual, expected = [list(row) for row in rows], self.answers[question]
        check([len(row) for row in actual], [len(row) for row in expected])
        for row, right in zip(actual, expected, strict=True):
            for value, wanted in zip(row, right, strict=True):
                if isinstance(wanted, str):
                    check(str(value), wanted)
                elif not math.isclose(value, wanted * times, rel_tol=1e-9):
                    check(value, wanted * times)


def events(path: Path, scale: float) -> Answers:
    """Four columns, a table with a row for each key, and ten links to each file."""
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    rows, keys = FILES * max(2, round(EVENTS * scale / FILES)), max(2, round(KEYS * scale))
    names = pa.array([f"category-{number:02}" for number in range(CATEGORIES)])
    table = pa.table(
        {
            "id": np.arange(rows),
            "key": random.integers(0, keys, rows),
            "category": names.take(random.integers(0, CATEGORIES, rows)),
            "value": random.random(rows),
        }
    )
    weights = pa.table({"key": random.permutation(keys), "weight": random.random(keys)})
    for name in ("events", "tenfold", "weights"):
        (path / name).mkdir(exist_ok=True)
    pq.write_table(weights, path / "weights/0.parquet")
    for number in range(FILES):
        file = path / f"events/{number}.parquet"
        pq.write_table(table.slice(number * rows // FILES, rows // FILES), file)
        for copy in range(10):
            os.link(file, path / f"tenfold/{copy}-{number}.parquet")

    frame: pd.DataFrame = table.to_pandas()
    by_key, joined = frame.groupby("key").value.sum(), frame.merge(weights.to_pandas(), on="key")
    first = frame[: rows // FILES]
    kept = first[first.id % 3 != 0]
    return {
        "sum": [[frame.value.sum()]],
        "few_groups": list(frame.groupby("category").value.sum().items()),
        "many_groups": group_digest(by_key.index.to_numpy(), by_key.to_numpy()),
        "join": [[len(joined), joined.value.sum(), joined.weight.sum()]],
        "sort": [[rows, float((frame.value * frame.key).sum())]],
        "batches": [[rows, float((frame.value * 2 + frame.key).sum())]],
        "rows": [[len(kept), float((kept.value * 2).sum())]],
    }


def group_digest(keys: Any, sums: Any) -> list[list[float]]:
    check(len(np.unique(keys)), len(keys))
    return [[float(sums.sum()), float((sums * (keys % 1000)).sum())]]


def sorted_digest(directory: str) -> list[list[float]]:
    """Each file is in order, and their ranges do not overlap."""
    import pyarrow.parquet as pq

    rows, total, ranges = 0, 0.0, []
    for file in Path(directory).glob("*.parquet"):
        if len(table := pq.read_table(file, columns=["key", "value"])):
            values = table["value"].to_numpy()
            check(bool((values[1:] >= values[:-1]).all()), True)
            ranges.append((values[0], values[-1]))
            rows, total = rows + len(table), total + float(values @ table["key"].to_numpy())
    bounds = [bound for pair in sorted(ranges) for bound in pair]
    check(bounds, sorted(bounds))
    return [[rows, total]]


def tpch(path: Path, scale: float) -> Answers:
    """Three tables from tpchgen-cli, with plain strings in place of views, which Ray needs."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    (tool,) = (file for file in distribution("tpchgen-cli").files if file.name == "tpchgen-cli")
    options = ["-s", str(max(scale, 0.001)), "--parts", str(FILES), "--output-dir", path, "--quiet"]
    subprocess.run(
        [tool.locate(), "parquet", "-T", "customer,orders,lineitem", *options], check=True
    )
    for file in path.glob("*/*.parquet"):
        table = pq.read_table(file)
        kinds = [pa.string() if str(kind) == "string_view" else kind for kind in table.schema.types]
        table = table.cast(
            pa.schema(f.with_type(k) for f, k in zip(table.schema, kinds, strict=True))
        )
        # The row groups and the encoding of decimals stay as the tool wrote them.
        rows = pq.read_metadata(file).row_group(0).num_rows
        pq.write_table(table, file, row_group_size=rows, store_decimal_as_integer=True)

    def read(name: str, columns: str) -> Any:
        names = columns.split()
        table = pq.read_table(path / name, columns=[f"{name[0]}_{each}" for each in names])
        plain = [
            column.cast(pa.string()).cast(pa.float64())
            if pa.types.is_decimal(column.type)
            else column
            for column in table.columns
        ]
        return pa.table(plain, names).to_pandas(date_as_object=False)

    day = np.datetime64
    lines = read(
        "lineitem", "orderkey quantity extendedprice discount tax returnflag linestatus shipdate"
    )
    lines["revenue"] = lines.extendedprice * (1 - lines.discount)
    lines["charge"] = lines.revenue * (1 + lines.tax)
    groups = lines[lines.shipdate <= day(Q1_LAST_DAY)].groupby(["returnflag", "linestatus"])
    sums = groups[["quantity", "extendedprice", "revenue", "charge"]].sum()
    means = groups[["quantity", "extendedprice", "discount"]].mean()
    q1 = [[*key, *sums.loc[key], *means.loc[key], size] for key, size in groups.size().items()]

    customers = read("customer", "custkey mktsegment")
    orders = read("orders", "orderkey custkey orderdate shippriority")
    orders = orders[orders.orderdate < day(Q3_DAY)]
    orders = orders.merge(customers[customers.mktsegment == "BUILDING"], on="custkey")
    late = lines[lines.shipdate > day(Q3_DAY)].merge(orders, on="orderkey")
    totals = late.groupby(["orderkey", "orderdate", "shippriority"], as_index=False).revenue.sum()
    top = totals.sort_values(["revenue", "orderdate"], ascending=[False, True])[:10]
    q3 = [
        [r.orderkey, str(r.orderdate.date()), r.shippriority, r.revenue] for r in top.itertuples()
    ]

    in_year = (lines.shipdate >= day(Q6_DAYS[0])) & (lines.shipdate < day(Q6_DAYS[1]))
    cheap = lines[in_year & lines.discount.between(0.05, 0.07) & (lines.quantity < 24)]
    return {"q1": q1, "q3": q3, "q6": [[(cheap.extendedprice * cheap.discount).sum()]]}


def images(path: Path, scale: float) -> Answers:
    """JPEG files of smooth noise, in each of which one colour is the strongest."""
    from PIL import Image

    random = np.random.default_rng(0)
    labels = random.integers(0, 3, max(2, round(IMAGES * scale)))
    (path / "images").mkdir(exist_ok=True)
    for number, strongest in enumerate(labels):
        pixels = random.integers(0, 160, (28, 28, 3), np.uint8)
        pixels[..., strongest] += 90
        Image.fromarray(pixels).resize((IMAGE_SIZE, IMAGE_SIZE)).save(path / f"images/{number}.jpg")
    return {"labels": [np.bincount(labels, minlength=3).tolist()]}


def label(image: Any) -> int:
    """The model: the strongest colour."""
    return int(image[::8, ::8].sum(axis=(0, 1)).argmax())
