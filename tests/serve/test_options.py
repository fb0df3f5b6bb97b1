"""Options whose effect the other tests do not show."""

import contextlib
import json

import psutil
import pytest
from fastapi import FastAPI, Request
from pydantic import BaseModel

import localray as ray
from localray import serve
from localray.util.state import list_actors
from tests.serve.support import HOT, Client, fetch, start


@serve.deployment
def where(request=None):
    return serve.get_replica_context().replica_tag


def test_it_listens_on_loopback_unless_it_is_told_otherwise():
    url = start({})

    (proxy,) = list_actors(filters=[("class_name", "=", "Proxy")])
    sockets = psutil.Process(proxy.pid).net_connections("tcp")
    assert [f"http://{each.laddr.ip}:{each.laddr.port}" for each in sockets] == [url]
    assert url.startswith("http://127.0.0.1:")


def test_a_session_header_keeps_to_its_replica_even_on_a_busy_connection():
    url = start({})
    serve.run(where.options(num_replicas=3).bind())

    def homes(client):
        return [client.text(headers={"x-session-id": f"user {n}"}) for n in range(30)]

    with Client(url) as new, Client(url) as busy:
        for _ in range(HOT):
            busy.text()
        assert homes(busy) == homes(new) and len(set(homes(new))) > 1


def test_an_app_from_a_function_has_its_root_path_and_ends_its_lifespan(tmp_path):
    url = start({"root_path": "/behind"})

    def make_app():
        @contextlib.asynccontextmanager
        async def lifespan(_):
            yield
            (tmp_path / "ended").touch()

        app = FastAPI(lifespan=lifespan)

        @app.get("/root")
        def root(request: Request):
            return request.scope["root_path"]

        return app

    serve.run(serve.deployment(serve.ingress(make_app)()).bind(), route_prefix="/api")

    assert json.loads(fetch(url, "/api/root").body) == "/behind/api"
    assert not (tmp_path / "ended").exists()
    serve.delete("default")
    assert (tmp_path / "ended").exists()


@contextlib.asynccontextmanager
async def load_model(app):
    app.state.model = "loaded"
    yield


api = FastAPI(lifespan=load_model)


@api.get("/")
def model():
    return api.state.model


def test_a_route_of_a_module_sees_the_app_that_the_lifespan_was_given():
    url = start({})

    serve.run(serve.deployment(serve.ingress(api)()).bind())

    assert fetch(url).body == b'"loaded"'


def test_a_handle_calls_a_method_that_is_also_a_route():
    start()
    app = FastAPI()

    class Result(BaseModel):  # It remembers this function's variables, and so the app.
        value: int

    @serve.deployment
    @serve.ingress(app)
    class Doubler:
        def __init__(self, checker):
            self.checker = checker

        @app.get("/")
        async def double(self, number: int):
            return await self.checker.remote(Result(value=number * 2))

    checker = serve.deployment(lambda result: result.value, name="checker")

    assert serve.run(Doubler.bind(checker.bind())).double.remote(2).result() == 4


def test_a_replica_that_no_node_could_hold_is_explained():
    start()
    app = where.options(ray_actor_options={"num_gpus": 64}).bind()

    serve.run_many([serve.RunTarget(app)], wait_for_applications_running=False)

    assert "'GPU': 64" in serve.status().applications["default"].deployments["where"].message
    serve.delete("default")
    assert not serve.status().applications


def test_local_testing_mode_needs_no_runtime_and_no_port():
    handle = serve.run(where.bind(), _local_testing_mode=True)

    assert handle.remote().result() and not serve.status().proxies
    assert not psutil.Process().children()
    ray.shutdown()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"num_replicas": 0}, "num_replicas"),
        ({"max_ongoing_requests": "5"}, "max_ongoing_requests"),
        ({"max_queued_requests": 0}, "max_queued_requests"),
        ({"num_replicas": 2, "autoscaling_config": {}}, "num_replicas is not allowed"),
        ({"autoscaling_config": {"min_replica": 1}}, "min_replica"),
        ({"autoscaling_config": {"min_replicas": 2}}, r"max_replicas \(1\) must be greater"),
        ({"ray_actor_options": {"max_restarts": 1}}, "max_restarts"),
        ({"placement_group_bundles": [{"CPU": 0.5}]}, "Enlarge that bundle"),
        ({"user_config": {"a": {1}}}, "JSON"),
        ({"request_router_config": {}}, "not supported"),
    ],
)
def test_a_wrong_option_is_named_where_it_is_given(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        where.options(**options)
