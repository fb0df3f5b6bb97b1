"""awswrangler takes Ray for its engine wherever `ray` can be imported. S3 is a local server."""

import io
import os

import awswrangler as wr
import boto3
import ray
from moto.server import ThreadedMotoServer

server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
os.environ.update(
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://{}:{}".format(*server.get_host_and_port()),
)
boto3.client("s3").create_bucket(Bucket="shop")

paths = [f"s3://shop/day{day}.csv" for day in range(3)]
for day, path in enumerate(paths):
    wr.s3.upload(io.BytesIO(f"sold\n{day}\n10\n".encode()), path)
assert wr.s3.read_csv(paths)["sold"].sum() == 33
assert set(wr.s3.describe_objects(paths)) == set(paths)
wr.s3.to_parquet(wr.s3.read_csv(paths), "s3://shop/all/", dataset=True)
assert wr.s3.read_parquet("s3://shop/all/")["sold"].sum() == 33
assert ray.is_initialized()
server.stop()
