"""What Ray Serve does too. These tests also run on Ray, where each replica takes seconds."""

import json
import socket

import pytest
from fastapi import FastAPI

from localray import serve
from tests.serve.support import fetch
from tests.support import PATIENCE

light = serve.deployment(ray_actor_options={"num_cpus": 0})


@pytest.fixture
def url(runtime):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"port": port})
    yield f"http://127.0.0.1:{port}"
    serve.shutdown()


def test_handles_compose_batch_stream_and_raise(url):
    @light
    class Doubler:
        @serve.batch(max_batch_size=2, batch_wait_timeout_s=PATIENCE)
        async def __call__(self, numbers):
            return [(2 * number, len(numbers)) for number in numbers]

    @light
    class Front:
        def __init__(self, doubler):
            self.doubler = doubler

        async def pair(self, *numbers):
            return [await each for each in [self.doubler.remote(n) for n in numbers]]

        def count(self, limit):
            yield from range(limit)

        def fail(self):
            raise KeyError("missing")

    front = serve.run(Front.bind(Doubler.bind()), name="sums", route_prefix=None)

    assert front.pair.remote(1, 2).result() == [(2, 2), (4, 2)]
    assert list(front.options(stream=True).count.remote(3)) == [0, 1, 2]
    with pytest.raises(KeyError):
        serve.get_app_handle("sums").fail.remote().result()
    status = serve.status().applications["sums"]
    assert (status.status, set(status.deployments)) == ("RUNNING", {"Front", "Doubler"})


def test_http_reaches_an_ingress_until_it_is_deleted(url):
    api = FastAPI()

    @serve.deployment(user_config={"factor": 3})
    @serve.ingress(api)
    class Scaler:
        def reconfigure(self, config):
            self.factor = config["factor"]

        @api.get("/times/{number}")
        def times(self, number: int):
            return {"product": self.factor * number, "share": 1 / number}

    serve.run(Scaler.bind(), name="scaler", route_prefix="/v1")

    assert json.loads(fetch(url, "/v1/times/2").body) == {"product": 6, "share": 0.5}
    paths = ["/v1/times/two", "/v1/times/0", "/v1/other", "/v2", "/-/healthz"]
    assert [fetch(url, path).status for path in paths] == [422, 500, 404, 404, 200]
    assert json.loads(fetch(url, "/-/routes").body) == {"/v1": "scaler"}
    serve.delete("scaler")
    assert not serve.status().applications
