"""smallpond starts the runtime itself, and runs DuckDB on each partition in a task."""

import pandas as pd
import smallpond

prices = pd.DataFrame({"ticker": list("abc") * 10, "price": range(30)})
prices.to_parquet("prices.parquet")

session = smallpond.init(data_root="pond", memory_allocator="system")
partitions = session.read_parquet("prices.parquet").repartition(3, hash_by="ticker")
query = "SELECT ticker, max(price) AS top FROM {0} GROUP BY ticker"
tops = session.partial_sql(query, partitions).to_pandas()
assert dict(zip(tops["ticker"], tops["top"], strict=True)) == {"a": 27, "b": 28, "c": 29}
