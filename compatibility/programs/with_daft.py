"""Daft's distributed runner shuffles, joins, and keeps a function's state in a pool of actors."""

import daft
import ray

ray.init(num_cpus=4, include_dashboard=False)
daft.set_runner_ray(noop_if_initialized=True)


@daft.cls(max_concurrency=1)
class Tax:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, amount: int) -> int:
        return amount * self.rate


sales = daft.from_pydict({"shop": [n % 3 for n in range(30)], "amount": list(range(30))})
names = daft.from_pydict({"shop": [0, 1, 2], "name": ["a", "b", "c"]})
totals = sales.into_partitions(3).groupby("shop").sum("amount").join(names, on="shop")
taxed = totals.with_column("tax", Tax(2)(daft.col("amount"))).sort("name")
assert taxed.to_pydict()["tax"] == [270, 290, 310]
