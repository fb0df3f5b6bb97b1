"""The `data` suite's questions, put to DuckDB and Daft, each in a sandboxed process of its own.

Daft pins its own pyarrow, so `DAFT_PYTHON` may name the interpreter of another environment.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import data_files, sandbox
from benchmarks.data_files import Q1_LAST_DAY, Q3_DAY, Q6_DAYS, Files
from benchmarks.engines import ROOT
from benchmarks.session import EngineError
from benchmarks.workload import CPUS, Meter, Reference

BATCH_SIZE = 64  # Of images.

QUERIES = {
    "sum": "SELECT sum(value) FROM events",
    "few_groups": "SELECT category, sum(value) FROM events GROUP BY category ORDER BY category",
    "many_groups": "SELECT key, sum(value) FROM events GROUP BY key",
    "join": "SELECT count(*), sum(value), sum(weight) FROM events JOIN weights USING (key)",
    "sort": "SELECT * FROM events ORDER BY value",
    "q1": f"""
        SELECT l_returnflag, l_linestatus, sum(l_quantity), sum(l_extendedprice),
            sum(l_extendedprice * (1 - l_discount)),
            sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)),
            avg(l_quantity), avg(l_extendedprice), avg(l_discount), count(*)
        FROM lineitem WHERE l_shipdate <= DATE '{Q1_LAST_DAY}' GROUP BY 1, 2 ORDER BY 1, 2""",
    "q3": f"""
        SELECT l_orderkey, o_orderdate, o_shippriority, sum(l_extendedprice * (1 - l_discount))
        FROM customer, orders, lineitem
        WHERE c_mktsegment = 'BUILDING' AND c_custkey = o_custkey AND l_orderkey = o_orderkey
            AND o_orderdate < DATE '{Q3_DAY}' AND l_shipdate > DATE '{Q3_DAY}'
        GROUP BY 1, 2, 3 ORDER BY 4 DESC, 2 LIMIT 10""",
    "q6": f"""
        SELECT sum(l_extendedprice * l_discount) FROM lineitem
        WHERE l_shipdate >= DATE '{Q6_DAYS[0]}' AND l_shipdate < DATE '{Q6_DAYS[1]}'
            AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24""",
}


def duckdb(question: str) -> Reference:
    is_tpch = question.startswith("q")
    needs = ["duckdb", "tpchgen-cli"] if is_tpch else ["duckdb"]
    make = data_files.tpch if is_tpch else data_files.events
    return _reference("DuckDB", sys.executable, needs, make, _ask_duckdb, question)


def daft() -> Reference:
    python = os.environ.get("DAFT_PYTHON", sys.executable)
    return _reference("Daft", python, ["daft", "PIL"], data_files.images, _ask_daft, "labels")


def _reference(
    label: str,
    python: str,
    needs: list[str],
    make: Callable[..., Any],
    ask: Callable[[Files, str, Meter], None],
    question: str,
) -> Reference:
    def measure(meter: Meter) -> float:
        source = (
            f"import {__name__} as m\n"
            f"files = m.Files(m.data_files.{make.__name__}, {meter.scale})\n"
            f"print(m.milliseconds(m.{ask.__name__}, files, {question!r}, {meter.scale}))"
        )
        with tempfile.TemporaryDirectory() as home:
            environment = sandbox.environment(Path(home)) | {"DO_NOT_TRACK": "1"}
            command = [*sandbox.network_namespace(), python, "-c", source]
            run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        if run.returncode:
            raise EngineError(f"{label} exited with status {run.returncode}:\n{run.stderr[-4000:]}")
        return float(run.stdout.split()[-1])

    return Reference(label, measure, needs, python)


def milliseconds(
    ask: Callable[[Files, str, Meter], None], files: Files, question: str, scale: float
) -> float:
    ask(files, question, Meter(scale))  # A warm-up, as the engines get.
    meter = Meter(scale)
    while meter.wants_more():
        ask(files, question, meter)
    return 1000 / meter.rate


def _ask_duckdb(files: Files, question: str, meter: Meter) -> None:
    import duckdb

    database = duckdb.connect(config={"threads": CPUS, "autoinstall_known_extensions": False})
    for table in {file.parent for file in files.path.glob("*/*.parquet")}:
        database.read_parquet(f"{table}/*.parquet").create_view(table.name)
    query = QUERIES[question]
    if question == "sort":
        with tempfile.TemporaryDirectory(dir=files.path.parent) as output:
            with meter.lap():
                database.sql(query).write_parquet(f"{output}/sorted.parquet")
            rows = data_files.sorted_digest(output)
    elif question == "many_groups":
        with meter.lap():
            columns = database.sql(query).fetchnumpy()
        rows = data_files.group_digest(*columns.values())
    else:
        with meter.lap():
            rows = database.sql(query).fetchall()
    files.check(question, rows)


def _ask_daft(files: Files, question: str, meter: Meter) -> None:
    import daft

    @daft.cls
    class Labeller:
        @daft.method.batch(return_dtype=daft.DataType.int64(), batch_size=BATCH_SIZE)
        def label(self, images: Any) -> list[int]:
            return [data_files.label(image) for image in images.to_pylist()]

    with meter.lap():
        frame = daft.from_glob_path(f"{files['images']}/*.jpg")
        images = daft.functions.decode_image(daft.col("path").download(), mode="RGB")
        labels = frame.select(Labeller().label(images).alias("label")).to_pydict()["label"]
    files.check(question, [np.bincount(labels, minlength=3)])
