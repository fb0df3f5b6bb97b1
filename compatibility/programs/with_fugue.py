"""Fugue runs transformations, joins, SQL and files on its Ray engine."""

import tempfile

import fugue.api as fa
import pandas as pd
import ray

sales = pd.DataFrame({"shop": [n % 5 for n in range(200)], "price": range(200)})
shops = pd.DataFrame({"shop": range(5), "city": list("abcde")})


def doubled(df: pd.DataFrame) -> pd.DataFrame:
    return df.assign(twice=df.price * 2)


def dearest(df: pd.DataFrame) -> pd.DataFrame:
    return df.head(1)


def check(result, expected):
    assert sorted(fa.as_array(result)) == sorted(expected.values.tolist())


ray.init(num_cpus=2, include_dashboard=False)
with fa.engine_context("ray"), tempfile.TemporaryDirectory() as directory:
    result = fa.transform(sales, doubled, schema="*,twice:long")
    assert isinstance(result, ray.data.Dataset)
    check(result, doubled(sales))

    by_shop = {"by": "shop", "presort": "price desc"}
    check(fa.transform(ray.data.from_pandas(sales), dearest, "*", partition=by_shop), sales.tail(5))
    check(fa.inner_join(sales, shops), sales.merge(shops))
    check(fa.union(shops, shops, distinct=False), pd.concat([shops, shops]))
    totals = fa.raw_sql("SELECT shop, SUM(price)::BIGINT AS total FROM", result, "GROUP BY shop")
    check(totals, sales.groupby("shop", as_index=False).sum())

    for name, options in ("a.parquet", {}), ("a.csv", {"header": True}), ("a.json", {}):
        fa.save(fa.repartition(sales, 3), f"{directory}/{name}", **options)
        loaded = fa.load(f"{directory}/{name}", columns="shop:long,price:long", **options)
        check(loaded, sales)
