"""A real S3 server on loopback. A test module gets its fixture by importing `s3`."""

import contextlib
import os
import threading

import pytest

BUCKET = "bucket"
REGION = "us-east-1"


class S3Server:
    """moto's server, on a thread. Set `intercept` to a WSGI application to stand in front of it.

    That application may pass a request on to `moto`, or answer as an outage or a policy would.
    """

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        self.moto = DomainDispatcherApplication(create_backend_app)
        self.intercept = None
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.host = f"127.0.0.1:{self._server.port}"
        self.url = f"http://{self.host}"
        # For the end of a URI, so that it leads here whatever the environment says.
        self.query = f"?scheme=http&region={REGION}&endpoint_override={self.host}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))
        self._thread.start()

    def put(self, key, data):
        with self._client() as client:
            client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def get(self, key):
        with self._client() as client:
            return client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def keys(self, prefix=""):
        with self._client() as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
            return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def create_bucket(self):
        with self._client() as client:
            client.create_bucket(Bucket=BUCKET)

    def close(self):
        from moto.backends import get_backend

        self._server.shutdown()
        self._thread.join()
        self._server.server_close()
        for regions in get_backend("s3").values():  # The objects belong to the process.
            for backend in regions.values():
                backend.reset()

    def _client(self):
        import boto3

        return contextlib.closing(boto3.client("s3", endpoint_url=self.url))

    def _answer(self, request, respond):
        return (self.intercept or self.moto)(request, respond)


@pytest.fixture
def s3(monkeypatch):
    """A server with the empty bucket `BUCKET`, which is where `s3://` leads from now on.

    Ask for it before `runtime`, so that workers inherit its environment.
    """
    pytest.importorskip("moto.server", reason="needs moto[server]")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with contextlib.closing(S3Server()) as server:
        settings = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": server.url,
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        server.create_bucket()
        yield server
