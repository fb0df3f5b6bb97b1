"""AWS SDK for pandas reads and writes S3 in its distributed mode, against moto on loopback."""

import logging
import os

from moto.server import ThreadedMotoServer

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
    MODIN_ENGINE="ray",
)

import awswrangler as wr  # noqa: E402
import boto3  # noqa: E402
import modin.pandas as mpd  # noqa: E402
import pandas as pd  # noqa: E402
import ray  # noqa: E402
from modin.pandas.io import to_pandas  # noqa: E402

ray.init(num_cpus=2, include_dashboard=False)
assert (wr.engine.get().value, wr.memory_format.get().value) == ("ray", "modin")
boto3.client("s3").create_bucket(Bucket="shop")

sales = pd.DataFrame({"id": range(1000), "price": [n / 4 for n in range(1000)]})
sales["colour"] = ["red", "green"] * 500
frame = mpd.DataFrame(sales)


def check(read, expected=sales):
    assert isinstance(read, mpd.DataFrame)
    rows = to_pandas(read).sort_values("id")[list(expected.columns)].values.tolist()
    assert rows == expected.values.tolist()


check(ray.data.from_modin(frame).to_modin())

wr.s3.to_parquet(frame, "s3://shop/one.parquet")
check(wr.s3.read_parquet("s3://shop/one.parquet"))

written = wr.s3.to_parquet(frame, "s3://shop/parts/", dataset=True, max_rows_by_file=250)
assert len(written["paths"]) == 4
check(wr.s3.read_parquet("s3://shop/parts/", columns=["id", "price"]), sales[["id", "price"]])
check(wr.s3.read_parquet("s3://shop/parts/", ray_args={"bulk_read": True}))

wr.s3.to_parquet(frame, "s3://shop/hive/", dataset=True, partition_cols=["colour"])
check(wr.s3.read_parquet("s3://shop/hive/", dataset=True))

wr.s3.to_csv(frame, "s3://shop/csv/", dataset=True, index=False)
check(wr.s3.read_csv("s3://shop/csv/"))

wr.s3.to_json(frame, "s3://shop/json/", dataset=True, index=False, orient="records", lines=True)
check(wr.s3.read_json("s3://shop/json/", orient="records", lines=True))

wr.s3.delete_objects("s3://shop/parts/")
assert wr.s3.list_objects("s3://shop/parts/") == []
ray.shutdown()
server.stop()
