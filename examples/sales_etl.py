"""Clean a year of orders, join them with the products, and write a report for each country.

The orders are CSV files with repeats, gaps and untidy text. pandas checks the result.

    python examples/sales_etl.py [NUMBER OF ORDERS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import localray as ray
from localray.data.aggregate import CountDistinct, Sum
from localray.data.expressions import col

PRODUCTS = 500
GROUP = ["country", "month", "category"]


def make_inputs(directory, count):
    random = np.random.default_rng(0)
    orders = pd.DataFrame(
        {
            "order": np.arange(count),
            "day": np.datetime64("2025-01-01") + random.integers(0, 365, count),
            "customer": random.integers(0, count // 10, count),
            "country": random.choice(["NO", "no ", "CH", " ch", "JP"], count),
            "product": random.zipf(1.5, count) % (PRODUCTS + 5),  # A few are not in the catalogue.
            "quantity": pd.array(random.integers(0, 9, count), "Int64"),
        }
    )
    orders.loc[random.random(count) < 0.02, "quantity"] = None
    (directory / "orders").mkdir()
    for number in range(4):
        orders[number::4].to_csv(directory / f"orders/{number}.csv", index=False)
    orders.sample(frac=0.05, random_state=0).to_csv(directory / "orders/resent.csv", index=False)
    products = {
        "product": np.arange(PRODUCTS),
        "category": random.choice(["books", "games", "tools"], PRODUCTS),
        "cents": random.integers(100, 10_000, PRODUCTS),
    }
    pd.DataFrame(products).to_parquet(directory / "products.parquet")


def run(directory):
    orders = ray.data.read_csv(str(directory / "orders"))
    products = ray.data.read_parquet(str(directory / "products.parquet"))
    distinct = orders.groupby(orders.columns()).count()
    report = (
        distinct.filter(expr=col("quantity") > 0)
        .with_column("country", col("country").str.strip().str.upper())
        .with_column("month", col("day").dt.month())
        .join(products, "inner", num_partitions=4, on=("product",))
        .with_column("revenue", col("quantity") * col("cents"))
        .groupby(GROUP)
        .aggregate(
            Sum("revenue", alias_name="revenue"), CountDistinct("customer", alias_name="customers")
        )
        .sort(GROUP)
    )
    report.write_parquet(str(directory / "report"), partition_cols=["country"])
    return ray.data.read_parquet(str(directory / "report")).sort(GROUP).to_pandas()


def run_in_pandas(directory):
    files = (directory / "orders").iterdir()
    orders = pd.concat(pd.read_csv(file, parse_dates=["day"]) for file in files).drop_duplicates()
    sales = orders[orders.quantity > 0].merge(pd.read_parquet(directory / "products.parquet"))
    sales = sales.assign(
        country=sales.country.str.strip().str.upper(),
        month=sales.day.dt.month,
        revenue=sales.quantity * sales.cents,
    )
    groups = sales.groupby(GROUP, as_index=False)
    return groups.agg(revenue=("revenue", "sum"), customers=("customer", "nunique"))


if __name__ == "__main__":
    with ray.init(), tempfile.TemporaryDirectory() as name:
        make_inputs(Path(name), int(sys.argv[1]) if sys.argv[1:] else 500_000)
        result, expected = run(Path(name)), run_in_pandas(Path(name))
    if result[list(expected)].to_numpy().tolist() != expected.to_numpy().tolist():
        sys.exit("The report differs from that of pandas.")
    print(result.groupby("country")["revenue"].sum().to_string())
    print(f"All {len(result)} rows of the report agree with pandas.")
