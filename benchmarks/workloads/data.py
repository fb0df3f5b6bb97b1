"""Data beside Ray Data, DuckDB and Daft. Each lap reads its files anew, on a warm runtime."""

import tempfile
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks import data_files, data_peers
from benchmarks.data_files import Q1_LAST_DAY, Q3_DAY, Q6_DAYS, Files
from benchmarks.processes import Processes
from benchmarks.workload import CPUS, Meter, Ray, workload

if TYPE_CHECKING:
    from benchmarks.session import Session

LONG_LAP = 4  # Seconds. A first lap is a warm-up, unless it is too long for that to matter.

BOTH: dict[str, Any] = {"skip": {"pool", "dask"}, "needs": "pyarrow", "warms_itself": True}
TPCH: dict[str, Any] = {**BOTH, "needs": "tpchgen-cli"}
ALONE: dict[str, Any] = {**BOTH, "skip": {"ray", "pool", "dask"}}


class Library:
    """The engine's Data, with the names that the programs use."""

    def __init__(self, ray: Ray, files: Files, events: str = "events") -> None:
        self.data, self.aggregate, expressions, types = (
            import_module(f"{ray.__name__}.data{module}")
            for module in ("", ".aggregate", ".expressions", ".datatype")
        )
        self.col = expressions.col
        self.files = files
        self._events = events
        self._float = types.DataType.float64()

    def read(self, table: str | None = None) -> Any:
        return self.data.read_parquet(self.files[table or self._events])

    def number(self, column: str) -> Any:
        """A decimal as a float, since the product of three would have too many digits for Ray."""
        return self.col(column).cast(self._float)


Program = Callable[[Library, Meter], Any]  # It times one lap, and returns the rows to check.


def milliseconds(
    ray: Ray,
    meter: Meter,
    question: str,
    make: Callable[..., Any] = data_files.events,
    copies: int = 1,
) -> float:
    library = Library(ray, Files(make, meter.scale), "events" if copies == 1 else "tenfold")
    start_workers(library.data)
    first = Meter(meter.scale)
    library.files.check(question, PROGRAMS[question](library, first), copies)
    if first.seconds > LONG_LAP:
        return 1000 * first.seconds
    while meter.wants_more():
        library.files.check(question, PROGRAMS[question](library, meter), copies)
    return 1000 / meter.rate


@cache
def start_workers(data: Any) -> None:
    """Have every worker import the libraries."""
    ids = data.range(1000, override_num_blocks=4 * CPUS)
    ids.map_batches(lambda batch: batch, batch_format="pandas").take_all()


def values(rows: list[dict[str, Any]]) -> list[list[Any]]:
    return [list(row.values()) for row in rows]


def total(library: Library, meter: Meter) -> Any:
    with meter.lap():
        return [[library.read().sum("value")]]


def few_groups(library: Library, meter: Meter) -> Any:
    with meter.lap():
        return sorted(values(library.read().groupby("category").sum("value").take_all()))


def many_groups(library: Library, meter: Meter) -> Any:
    with meter.lap():
        frame = library.read().groupby("key").sum("value").to_pandas()
    return data_files.group_digest(*(np.asarray(frame[name]) for name in ("key", "sum(value)")))


def join(library: Library, meter: Meter) -> Any:
    count, add = library.aggregate.Count, library.aggregate.Sum
    with meter.lap():
        joined = library.read().join(library.read("weights"), "inner", 4 * CPUS, on=("key",))
        return values([joined.aggregate(count(), add("value"), add("weight"))])


def sort(library: Library, meter: Meter) -> Any:
    with tempfile.TemporaryDirectory(dir=library.files.path.parent) as output:
        with meter.lap():
            library.read().sort("value").write_parquet(output)
        return data_files.sorted_digest(output)


def q1(library: Library, meter: Meter) -> Any:
    col, number, functions = library.col, library.number, library.aggregate
    with meter.lap():
        lines = library.read("lineitem").filter(expr=col("l_shipdate") <= Q1_LAST_DAY)
        for name in ("quantity", "extendedprice", "discount"):
            lines = lines.with_column(name, number(f"l_{name}"))
        lines = lines.with_column("revenue", col("extendedprice") * (1 - col("discount")))
        lines = lines.with_column("charge", col("revenue") * (1 + number("l_tax")))
        keys, sums = (
            ["l_returnflag", "l_linestatus"],
            ["quantity", "extendedprice", "revenue", "charge"],
        )
        groups = lines.select_columns([*keys, *sums, "discount"]).groupby(keys)
        means = map(functions.Mean, ["quantity", "extendedprice", "discount"])
        result = groups.aggregate(*map(functions.Sum, sums), *means, functions.Count())
        return sorted(values(result.take_all()))


def q3(library: Library, meter: Meter) -> Any:
    col, number, read = library.col, library.number, library.read
    with meter.lap():
        customers = read("customer").filter(expr=col("c_mktsegment") == "BUILDING")
        orders = read("orders").filter(expr=col("o_orderdate") < Q3_DAY)
        orders = orders.select_columns(["o_orderkey", "o_custkey", "o_orderdate", "o_shippriority"])
        orders = orders.join(
            customers.select_columns(["c_custkey"]), "inner", CPUS, ("o_custkey",), ("c_custkey",)
        )
        lines = read("lineitem").filter(expr=col("l_shipdate") > Q3_DAY)
        lines = lines.with_column("revenue", number("l_extendedprice") * (1 - number("l_discount")))
        lines = lines.select_columns(["l_orderkey", "revenue"])
        joined = lines.join(orders, "inner", 4 * CPUS, ("l_orderkey",), ("o_orderkey",))
        totals = joined.groupby(["l_orderkey", "o_orderdate", "o_shippriority"]).sum("revenue")
        return values(totals.sort(["sum(revenue)", "o_orderdate"], [True, False]).take(10))


def q6(library: Library, meter: Meter) -> Any:
    day, discount, number = library.col("l_shipdate"), library.number("l_discount"), library.number
    with meter.lap():
        lines = library.read("lineitem").filter(expr=(day >= Q6_DAYS[0]) & (day < Q6_DAYS[1]))
        lines = lines.filter(
            expr=(discount >= 0.05) & (discount <= 0.07) & (number("l_quantity") < 24)
        )
        lines = lines.with_column("revenue", number("l_extendedprice") * discount)
        return [[lines.select_columns(["revenue"]).sum("revenue")]]


def batches(library: Library, meter: Meter) -> Any:
    def score(batch: dict[str, Any]) -> dict[str, Any]:
        return {"id": batch["id"], "score": batch["value"] * 2 + batch["key"]}

    count, summed = 0, 0.0
    with meter.lap():
        for batch in library.read().map_batches(score).iter_batches(batch_size=4096):
            count, summed = count + len(batch["id"]), summed + batch["score"].sum()
    return [[count, summed]]


def rows(library: Library, meter: Meter) -> Any:
    with meter.lap():
        mapped = library.read("events/0.parquet").map(
            lambda row: {**row, "value": row["value"] * 2}
        )
        frame = mapped.filter(lambda row: row["id"] % 3 != 0).to_pandas()
    return [[len(frame), frame["value"].sum()]]


def labels(library: Library, meter: Meter) -> Any:
    class Labeller:
        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
            return {"label": np.array([data_files.label(image) for image in batch["image"]])}

    pool = library.data.ActorPoolStrategy(size=max(1, CPUS // 4))
    with meter.lap():
        images = library.data.read_images(library.files["images"], mode="RGB")
        found = images.map_batches(
            Labeller, batch_size=data_peers.BATCH_SIZE, compute=pool
        ).take_all()
    return [np.bincount([row["label"] for row in found], minlength=3)]


PROGRAMS: dict[str, Program] = {
    "sum": total,
    **{
        program.__name__: program
        for program in (few_groups, many_groups, join, sort, q1, q3, q6, batches, rows, labels)
    },
}


@workload("A sum of 8 million rows", "ms", reference=data_peers.duckdb("sum"), **BOTH)
def data_sum(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "sum")


@workload("A group-by with 20 groups", "ms", reference=data_peers.duckdb("few_groups"), **BOTH)
def data_few_groups(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "few_groups")


@workload(
    "A group-by with 500,000 groups", "ms", reference=data_peers.duckdb("many_groups"), **BOTH
)
def data_many_groups(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "many_groups")


@workload("A join to 500,000 rows, and its sums", "ms", reference=data_peers.duckdb("join"), **BOTH)
def data_join(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "join")


@workload("Sort and write", "ms", reference=data_peers.duckdb("sort"), **BOTH)
def data_sort(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "sort")


@workload("TPC-H query 1, at scale factor 1", "ms", reference=data_peers.duckdb("q1"), **TPCH)
def data_q1(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "q1", data_files.tpch)


@workload("TPC-H query 3", "ms", reference=data_peers.duckdb("q3"), **TPCH)
def data_q3(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "q3", data_files.tpch)


@workload("TPC-H query 6", "ms", reference=data_peers.duckdb("q6"), **TPCH)
def data_q6(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "q6", data_files.tpch)


@workload("`map_batches` into `iter_batches` of 4,096 rows", "ms", **BOTH)
def data_batches(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "batches")


@workload("`map` and `filter` by rows, on 1 million", "ms", **BOTH)
def data_rows(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "rows")


@workload(
    "Decoding 4,000 images and labelling them on an actor pool",
    "ms",
    reference=data_peers.daft(),
    **{**BOTH, "needs": "PIL"},
)
def data_images(ray: Ray, meter: Meter) -> float:
    return milliseconds(ray, meter, "labels", data_files.images)


def growth(ray: Ray, meter: Meter, question: str) -> float:
    return milliseconds(ray, Meter(meter.scale), question, copies=10) / milliseconds(
        ray, meter, question
    )


@workload("Ten times the rows: the time of `map_batches`", "times", **ALONE)
def data_tenfold_batches(ray: Ray, meter: Meter) -> float:
    return growth(ray, meter, "batches")


@workload("Ten times the rows: the time of the group-by with 500,000 groups", "times", **ALONE)
def data_tenfold_groups(ray: Ray, meter: Meter) -> float:
    return growth(ray, meter, "many_groups")


@workload("Ten times the rows: the time of the join", "times", **ALONE)
def data_tenfold_join(ray: Ray, meter: Meter) -> float:
    return growth(ray, meter, "join")


@workload("Ten times the rows: the time to sort and write", "times", **ALONE)
def data_tenfold_sort(ray: Ray, meter: Meter) -> float:
    return growth(ray, meter, "sort")


def peak_memory(ray: Ray, scale: float, copies: int) -> float:
    """Of all processes of a fresh runtime, since a store keeps the pages that it has used."""
    processes, done, peak = Processes.of_this_session(), threading.Event(), 0.0

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, processes.pss())

    with ray.init("local"):
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            milliseconds(ray, Meter(scale), "batches", copies=copies)
        finally:
            done.set()
            watcher.join()
        return max(peak, processes.pss())


@workload(
    "Ten times the rows: the peak memory of `map_batches` (PSS)", "times", probe=True, **ALONE
)
def data_tenfold_memory(session: "Session") -> float:
    Files(data_files.events, session.scale)  # Making them takes more memory than reading them.
    source = (
        f"import {session.engine.api} as ray, {__name__} as m; print(m.peak_memory(ray, %r, %r))"
    )
    once, tenfold = (float(session.run_python(source % (session.scale, n))) for n in (1, 10))
    return tenfold / once
