"""Modin starts the runtime itself. Each result is compared with that of pandas."""

import os
import tempfile

os.environ["MODIN_ENGINE"] = "ray"

import modin.pandas as mpd
import numpy as np
import pandas as pd
import ray
from modin.distributed.dataframe.pandas import from_partitions, unwrap_partitions
from modin.pandas.io import from_ray, to_pandas, to_ray

random = np.random.default_rng(0)
sales = pd.DataFrame(
    {
        "shop": random.integers(0, 20, 50_000),
        "price": random.random(50_000),
        "colour": random.choice(["red", "green", "blue"], 50_000),
    }
)
shops = pd.DataFrame({"shop": range(20), "floor": np.arange(20) % 3})


def check(ours, theirs):
    pd.testing.assert_frame_equal(to_pandas(ours), theirs)


frame = mpd.DataFrame(sales)
assert ray.is_initialized()

for operation in (
    lambda df: df.groupby("shop").agg({"price": "mean"}),
    lambda df: df[df.price > 0.5].sort_values("price"),
    lambda df: df.assign(initial=df.colour.apply(lambda name: name[0])),
    lambda df: df.pivot_table(index="shop", columns="colour", values="price"),
    lambda df: df.describe(),
    lambda df: df[["shop", "price"]].head(100).T,
):
    check(operation(frame), operation(sales))
check(frame.merge(mpd.DataFrame(shops), on="shop"), sales.merge(shops, on="shop"))
check(mpd.concat([frame, frame]), pd.concat([sales, sales]))

with tempfile.TemporaryDirectory() as directory:
    frame.to_csv(f"{directory}/sales.csv", index=False)
    check(mpd.read_csv(f"{directory}/sales.csv"), sales)
    frame.to_parquet(f"{directory}/sales.parquet")
    check(mpd.read_parquet(f"{directory}/sales.parquet"), sales)

partitions = unwrap_partitions(frame, axis=0)
assert sum(map(len, ray.get(partitions))) == len(sales)
check(from_partitions(partitions, axis=0), sales)

dataset = to_ray(frame)
assert dataset.count() == len(sales)
check(from_ray(dataset).reset_index(drop=True), sales)
