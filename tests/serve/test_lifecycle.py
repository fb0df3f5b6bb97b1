"""Updates, failures, health and scaling, each under the requests that it must not lose."""

import asyncio
import contextlib
import ctypes
import json
import logging
import os
import select
import signal
import socket
import sys
import time
from dataclasses import replace

import pytest

import localray as ray
from localray import serve
from localray.cluster_utils import Cluster
from localray.serve import client
from localray.serve.control import launcher
from localray.serve.exceptions import DeploymentUnavailableError, RayServeException
from localray.util.state import list_actors
from tests.serve.support import (
    Client,
    dial,
    fetch,
    handle_load,
    http_load,
    pass_through,
    read_to_end,
    replica_states,
    start,
    wait_for_replicas,
)
from tests.support import PATIENCE, is_running, run_driver, wait_for_exit, wait_until

QUICK = {"upscale_delay_s": 0, "downscale_delay_s": 0.1, "look_back_period_s": 0.1}
CHECKED = {"health_check_period_s": 0.05, "health_check_timeout_s": 0.5}


@serve.deployment
class Says:
    def __init__(self, text="v1", gate=None, inner=None):
        if text == "broken":
            raise ValueError("no weights")
        self.text, self.gate, self.inner = text, gate, inner

    def reconfigure(self, config):
        self.text = config["text"]

    async def __call__(self, request=None):
        if request and request.url.path == "/hold":
            await pass_through(self.gate)
        if request and request.url.path == "/pid":
            return os.getpid()
        return await self.inner.remote() if self.inner else self.text

    def where(self):
        context = ray.get_runtime_context()
        rank = serve.get_replica_context().rank.rank
        return os.getpid(), context.get_node_id(), rank, ray.get_gpu_ids()


def places(handle):
    return handle.broadcast("where").results()


def pid_of(class_name):
    (actor,) = list_actors(filters=[("class_name", "=", class_name), ("state", "=", "ALIVE")])
    return actor.pid


def assert_refused(url):
    with pytest.raises(ConnectionRefusedError):
        dial(url)


def test_an_update_loses_no_request_and_a_broken_one_never_serves():
    url = start({})
    serve.run(Says.options(num_replicas=2).bind("v1"))

    with http_load(url) as load:
        load.wait_for("v1")
        handle = serve.run(Says.options(num_replicas=2).bind("v2"))
        assert handle.remote().result() == "v2"
        with pytest.raises(RuntimeError, match=r"(?s)ValueError: no weights.*goes on serving"):
            serve.run(Says.bind("v3", None, Says.options(name="Inner").bind("broken")))
        load.wait_for("v2")

    assert not load.errors and set(load.answers) == {"v1", "v2"}
    assert serve.status().applications["default"].status == "DEPLOY_FAILED"
    wait_until(lambda: len(ray.util.list_named_actors(True)) == 5, "only what serves is left")


def test_an_update_with_no_room_beside_the_old_replica_takes_its_place_and_can_go_back():
    start(num_cpus=1)
    handle = serve.run(Says.bind("v1"))

    with handle_load(handle) as load:
        serve.run(Says.bind("v2"))
        with pytest.raises(RuntimeError, match="no weights"):
            serve.run(Says.options(max_constructor_retry_count=1).bind("broken"))
        load.wait_for("v2", 10)

    assert not load.errors


def test_a_proxy_that_is_slow_to_get_a_new_ingress_fails_no_request():
    def delay_new_routes(proxy):
        set_routes = type(proxy).set_routes

        async def late(self, table):
            await asyncio.sleep(0.5)
            await set_routes(self, table)

        type(proxy).set_routes = late

    url = start({})
    serve.run(Says.options(name="Old").bind("v1"))
    (node,) = serve.status().proxies
    proxy = ray.get_actor(f"SERVE_PROXY_ACTOR-{node}", "serve")
    ray.get(proxy.__ray_call__.remote(delay_new_routes))

    with http_load(url) as load:
        serve.run(Says.options(name="New").bind("v2"))
        load.wait_for("v2", 5)

    assert not load.errors


def test_an_update_of_deployments_that_hold_every_cpu_fails_no_request():
    url = start({}, num_cpus=2)
    once = Says.options(max_constructor_retry_count=1)

    def app(text, outer="Outer", inner="Inner", cpus=1):
        callee = once.options(name=inner, ray_actor_options={"num_cpus": cpus}).bind(text)
        caller = once.options(name=outer, ray_actor_options={"num_cpus": 2 - cpus})
        return caller.bind("", None, callee)

    serve.run(app("v1"))
    with http_load(url) as load:
        serve.run(app("v2"))
        with pytest.raises(RuntimeError, match="no weights"):
            serve.run(app("broken"))
        load.wait_for("v2", 5)
        serve.run(app("v3", cpus=1.5))
        serve.run(app("v4", "Front", "Back"))
        load.wait_for("v4", 5)

    assert not load.errors


def test_a_new_constructor_calls_the_new_version_of_another_deployment():
    start()

    @serve.deployment
    class Asks:
        async def __init__(self, inner):
            self.heard = await inner.remote()

        def __call__(self):
            return self.heard

    for text in ("v1", "v2"):
        assert serve.run(Asks.bind(Says.bind(text))).remote().result() == text


def test_the_same_code_is_reconfigured_and_scaled_in_place():
    start()

    def deploy(count, config):
        app = Says.options(num_replicas=count, user_config=config).bind()
        release = client.build(app, name="default", route_prefix=None, code_version="1")
        client.deploy_built([release])
        return serve.get_app_handle("default")

    before = places(deploy(1, {"text": "a"}))
    handle = deploy(2, {"text": "b"})
    with pytest.raises(RuntimeError, match="KeyError: 'text'"):
        deploy(2, {})
    wait_for_replicas("Says", 2)

    assert before[0] in places(handle) and sorted(place[2] for place in places(handle)) == [0, 1]
    assert handle.broadcast("__call__").results() == ["b", "b"]


def test_what_cannot_start_fails_at_once_with_its_cause():
    ray.init("local", num_cpus=4)
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, pytest.raises(RuntimeError, match="Address already in use"):
        start({"port": taken.getsockname()[1]})
    with pytest.raises(RuntimeError, match="no-such-file"):
        start({"ssl_certfile": "no-such-file", "ssl_keyfile": "no-such-file"})
    url = start({})

    with pytest.raises(RuntimeError, match="ValueError: no weights"):
        serve.run(Says.bind("broken"))

    assert fetch(url).status == 503
    with pytest.raises(DeploymentUnavailableError):
        serve.get_app_handle("default").remote().result()
    with pytest.raises(RayServeException, match='Prefix / is being used by application "default"'):
        serve.run(Says.bind(), name="other")
    serve.shutdown()
    assert_refused(url)


def test_a_launcher_that_could_not_start_fails_run_with_its_cause(monkeypatch):
    class Unstartable:
        def __init__(self, *_):
            raise OSError("no descriptor is free")

    def deploy_once_it_has_died(*args, deploy=client.deploy_built, **options):
        filters = [("class_name", "=", "Unstartable"), ("state", "=", "DEAD")]
        wait_until(lambda: list_actors(filters=filters), "the launcher has died")
        deploy(*args, **options)

    start({})
    monkeypatch.setattr(launcher, "Launcher", Unstartable)
    monkeypatch.setattr(client, "deploy_built", deploy_once_it_has_died)

    with pytest.raises(RuntimeError, match=r"(?s)deploy it again.*no descriptor is free"):
        serve.run(Says.bind("v1"))


def test_deletion_lets_requests_finish_and_then_runs_the_destructor(gate, tmp_path):
    start()

    @serve.deployment
    class Outer:
        def __init__(self, inner):
            self.inner = inner

        async def __call__(self):
            await pass_through(gate)
            return await self.inner.remote()

        async def __del__(self):
            (tmp_path / "ended").touch()

    response = serve.run(Outer.bind(Says.bind())).remote()
    gate.wait_for_arrivals()

    serve.delete("default", _blocking=False)

    assert replica_states("Outer") == {"STOPPING": 1}
    gate.open()
    assert response.result() == "v1"
    wait_until(lambda: not serve.status().applications, "it has been deleted")
    assert (tmp_path / "ended").exists()


def test_connections_outlive_a_killed_replica_that_fails_only_what_it_ran(gate):
    url = start({})
    serve.run(Says.options(max_ongoing_requests=1).bind("v1", gate))
    with contextlib.ExitStack() as stack:
        running, waiting, idle = (stack.enter_context(Client(url)) for _ in range(3))
        for _ in range(40):  # Now the replica keeps all three.
            (pid,) = {int(each.text("/pid")) for each in (running, waiting, idle)}
        running.send("/hold")
        gate.wait_for_arrivals()
        waiting.send("/pid")

        os.kill(pid, signal.SIGKILL)

        assert running.answer().status == 500
        assert int(waiting.answer().body) == int(idle.text("/pid")) != pid


def test_past_the_queue_http_is_refused_while_the_others_wait(gate):
    url = start({})
    refusal = {"status_code": 429, "retry_after_s": 1.5}
    options = {"max_ongoing_requests": 1, "max_queued_requests": 1, "backpressure_config": refusal}
    serve.run(Says.options(**options).bind("v1", gate))
    with contextlib.ExitStack() as stack:
        running, *others = (stack.enter_context(Client(url)) for _ in range(3))
        running.send("/hold")
        gate.wait_for_arrivals()

        for each in others:
            each.send()

        assert select.select([each.sock for each in others], [], [], PATIENCE)[0]
        gate.open()
        answers = {(a.status, a.headers["retry-after"]) for a in map(Client.answer, others)}
        assert answers == {(200, None), (429, "2")}


def test_a_slow_request_or_a_slow_client_gets_408(gate):
    url = start({"client_timeout_s": 1, "request_timeout_s": 2})
    serve.run(Says.bind("v1", gate))
    cases = [
        (b"GET / HTTP/1.1\r\nhos", b"did not arrive"),
        (b"POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\nab", b""),
        (b"GET /hold HTTP/1.1\r\nhost: x\r\n\r\n", b"timed out"),
    ]
    with contextlib.ExitStack() as stack:
        socks = {stack.enter_context(dial(url)): case for case in cases}
        for sock, (request, _) in socks.items():
            sock.sendall(request)

        for sock, (_, text) in socks.items():
            received = read_to_end(sock)
            assert received.startswith(b"HTTP/1.1 408") and text in received


def test_serving_goes_on_while_the_controller_restarts_and_the_proxy_comes_back():
    url = start({})
    handle = serve.run(Says.bind())
    before = places(handle)

    with http_load(url) as over_http, handle_load(handle) as direct:
        direct.wait_for(count=10)
        os.kill(controller := pid_of("Controller"), signal.SIGKILL)
        wait_for_exit(controller)
        assert places(handle) == before
        serve.run(Says.bind("v2"))
        over_http.wait_for("v2", 10)
    os.kill(proxy := pid_of("Proxy"), signal.SIGKILL)
    wait_for_exit(proxy)

    def answer():
        with contextlib.suppress(OSError):
            return fetch(url).body

    assert not over_http.errors and not direct.errors
    assert wait_until(answer, "another proxy listens on that port") == b"v2"


def test_an_update_goes_on_after_the_controller_was_killed_in_its_midst(gate):
    start()

    class Slow(Says.func_or_class):
        def __init__(self):
            gate.pass_through()
            super().__init__("v2")

    with handle_load(serve.run(Says.options(num_replicas=2).bind())) as load:
        update = serve.RunTarget(Says.options(Slow, num_replicas=2).bind())
        serve.run_many([update], wait_for_applications_running=False)
        gate.wait_for_arrivals()
        os.kill(pid_of("Controller"), signal.SIGKILL)
        gate.open()

        wait_until(lambda: serve.status().applications["default"].status == "RUNNING", "it is over")
        load.wait_for("v2", 10)

    assert not load.errors and len(gate.arrivals()) == 2
    assert len(list_actors(filters=[("class_name", "=", "Replica"), ("state", "=", "ALIVE")])) == 2


def test_without_a_surge_the_old_replica_ends_before_the_new_one_starts():
    start()

    @serve.deployment(max_surge_percent=0)
    class Successor:
        def __init__(self, predecessor=None):
            self.has_met = bool(predecessor) and is_running(predecessor)

        def __call__(self):
            return os.getpid(), self.has_met

    first, _ = serve.run(Successor.bind()).remote().result()

    assert serve.run(Successor.bind(first)).remote().result()[1] is False


def test_a_constructor_that_crashes_fails_run_and_one_that_hangs_can_be_deleted(gate):
    start()

    @serve.deployment
    class Fragile:
        def __init__(self, action):
            action()

    with pytest.raises(RuntimeError, match=r"(?s)failed to start.*exit code 3"):
        serve.run(Fragile.bind(lambda: os._exit(3)))
    hanging = serve.RunTarget(Fragile.bind(gate.pass_through))
    serve.run_many([hanging], wait_for_applications_running=False)
    (pid,) = gate.wait_for_arrivals()

    serve.delete("default")

    wait_for_exit(pid)


@pytest.mark.parametrize("fault", ["raises", "hangs", "async hangs", "freezes"])
def test_a_sick_replica_is_replaced(fault):
    start()

    class Patient:
        is_sick = False

        def __call__(self, is_sick=False):
            self.is_sick = is_sick
            return os.getpid()

        def check_health(self):
            if self.is_sick and fault == "hangs":
                time.sleep(600)
            assert not self.is_sick or fault == "freezes"

    class AsyncPatient(Patient):
        async def check_health(self):
            await asyncio.sleep(600 * self.is_sick)

    patient = AsyncPatient if fault.startswith("async") else Patient
    handle = serve.run(serve.deployment(patient, **CHECKED).bind())

    pid = handle.remote(True).result()
    if fault == "freezes":
        os.kill(pid, signal.SIGSTOP)

    wait_for_exit(pid)
    assert handle.remote().result() != pid


def test_a_busy_replica_is_never_replaced():
    start()

    @serve.deployment(**CHECKED)
    class Busy:
        async def __call__(self, seconds):
            time.sleep(seconds)  # It blocks the loop that the check needs.
            return os.getpid()

        async def check_health(self):
            pass

    handle = serve.run(Busy.bind())

    assert handle.remote(2).result() == handle.remote(0).result()
    assert replica_states("Busy") == {"RUNNING": 1}


def test_requests_that_hold_the_gil_do_not_fail_a_check_on_a_thread():
    start()

    @serve.deployment(health_check_period_s=0.01, health_check_timeout_s=0.1)
    class Native:
        has_worked = False

        def __call__(self):
            self.has_worked = True
            ctypes.PyDLL(None).usleep(110_000)
            return os.getpid()

        def check_health(self):
            for _ in range(3 * self.has_worked):
                time.sleep(0.001)

    handle = serve.run(Native.bind())

    responses = [handle.remote() for _ in range(25)]
    assert len({response.result() for response in responses}) == 1


def test_scaling_down_waits_for_a_request_that_outlasts_the_default_timeout(gate, tmp_path):
    url = start({})
    enough = tmp_path / "enough"
    policy = {"policy_function": lambda _: (1 if enough.exists() else 2, {})}
    scaling = {"initial_replicas": 2, "max_replicas": 2, "policy": policy, **QUICK}
    app = Says.options(autoscaling_config=scaling, max_ongoing_requests=1).bind("v1", gate)
    release = client.build(app, name="default", route_prefix="/")
    spec = release.deployments["Says"]
    config = replace(spec.config, graceful_shutdown_timeout_s=0.3)  # As if that were the default.
    client.deploy_built([replace(release, deployments={"Says": replace(spec, config=config)})])

    with Client(url) as first, Client(url) as second:
        for each in (first, second):
            each.send("/hold")
        gate.wait_for_arrivals(2)
        enough.touch()
        wait_until(lambda: "STOPPING" in replica_states("Says"), "one is being stopped")

        assert not select.select([first.sock, second.sock], [], [], 1)[0]
        gate.open()
        assert first.answer().body == second.answer().body == b"v1"
    wait_for_replicas("Says", 1)


def test_replicas_follow_the_load_to_zero_and_back_on_one_connection(gate):
    url = start({})
    scaling = {"min_replicas": 0, "max_replicas": 2, "target_ongoing_requests": 1, **QUICK}
    serve.run(Says.options(autoscaling_config=scaling).bind("v1", gate))
    assert replica_states("Says") == {}

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(url)) for _ in range(3)]
        for each in clients:
            each.send("/hold")
        wait_for_replicas("Says", 2)
        gate.open()
        assert [each.answer().body for each in clients] == [b"v1"] * 3
        assert {clients[0].text() for _ in range(40)} == {"v1"}
        wait_for_replicas("Says", 0)

        assert clients[0].text() == "v1"


def test_a_policy_scales_on_the_replicas_own_metric(tmp_path):
    start()
    (backlog := tmp_path / "backlog").write_text("3")

    def policy(context, per_replica):
        sizes = context.aggregated_metrics.get("backlog", {}).values()
        return max(sizes, default=1) / per_replica, context.policy_state

    scaling = {"max_replicas": 4, "metrics_interval_s": 0.02, **QUICK}
    scaling["policy"] = {"policy_function": policy, "policy_kwargs": {"per_replica": 1}}

    @serve.deployment(autoscaling_config=scaling)
    class Consumer:
        def record_autoscaling_stats(self):
            return {"backlog": int(backlog.read_text() or 1)}

    serve.run(Consumer.bind())

    wait_for_replicas("Consumer", 3)
    backlog.write_text("1")
    wait_for_replicas("Consumer", 1)


def test_requests_are_refused_while_replicas_cannot_come_back_from_zero():
    start()
    handle = serve.run(Says.options(autoscaling_config={"min_replicas": 0}).bind("broken"))

    with pytest.raises(DeploymentUnavailableError, match="keep failing to start"):
        handle.remote().result()

    status = serve.status().applications["default"]
    assert status.status == "UNHEALTHY" and "no weights" in status.deployments["Says"].message


def test_replicas_share_gpus_and_have_groups_that_go_with_them():
    start(num_gpus=1)
    bundles = [{"CPU": 1, "GPU": 0.5}, {"CPU": 1}]
    options = {"ray_actor_options": {"num_gpus": 0.5}, "placement_group_bundles": bundles}

    handle = serve.run(Says.options(num_replicas=2, **options).bind())

    assert [list(map(int, place[3])) for place in places(handle)] == [[0], [0]]
    assert ray.available_resources()["CPU"] == 12
    serve.delete("default")
    wait_until(lambda: ray.available_resources()["CPU"] == 16, "the groups have been removed")


def test_an_application_outlives_its_program_and_a_node(tmp_path):
    (tmp_path / "model.py").write_text("def predict():\n    return 'from the module'\n")
    program = """
        import model
        import localray as ray
        from localray import serve

        ray.init(runtime_env={"env_vars": {"BY": "the program"}})

        @serve.deployment(num_replicas=2, max_replicas_per_node=1)
        def predict():
            import os
            return model.predict(), os.environ["BY"], ray.get_runtime_context().get_node_id()

        serve.run(predict.bind())
    """
    with Cluster() as cluster:
        cluster.add_node(num_cpus=0)
        doomed, survivor = cluster.add_node(num_cpus=4), cluster.add_node(num_cpus=4)
        ray.init(cluster.address)
        url = start({})
        run_driver(tmp_path, program, env={"RAY_ADDRESS": cluster.address})

        def answers():
            return {tuple(json.loads(fetch(url).body)) for _ in range(6)}

        assert {answer[2] for answer in answers()} == {doomed.node_id, survivor.node_id}
        cluster.remove_node(doomed, allow_graceful=False)
        assert {answer[2] for answer in answers()} == {survivor.node_id}
        new = cluster.add_node(num_cpus=4)
        wanted = ("from the module", "the program", new.node_id)
        wait_until(lambda: wanted in answers(), "the new node has a replica")
        ray.shutdown()


def test_large_arguments_outlive_the_node_that_deployed_them():
    @serve.deployment
    class Model:
        def __init__(self, weights):
            self.weights = weights

        def __call__(self):
            return len(self.weights), ray.get_runtime_context().get_node_id()

    with Cluster() as cluster:
        cluster.add_node(num_cpus=0)
        doomed = cluster.add_node(num_cpus=2)
        ray.init(cluster.address)
        start()
        handle = ray.get(ray.remote(lambda: serve.run(Model.bind(bytes(10**6)))).remote())

        cluster.remove_node(doomed, allow_graceful=False)
        new = cluster.add_node(num_cpus=1)

        assert handle.remote().result(timeout_s=PATIENCE) == (10**6, new.node_id)
        ray.shutdown()


@pytest.mark.parametrize("local_mode", [False, True])
def test_a_private_runtime_takes_its_port_with_it(local_mode, capfd):
    url = start({}, local_mode=local_mode)
    handle = serve.run(Says.options(num_replicas=2).bind("v1", None, Says.bind("inner")))
    with Client(url) as connection:
        assert {connection.text() for _ in range(40)} == {"inner"}
        assert ({place[0] for place in places(handle)} == {os.getpid()}) == local_mode
        assert sorted(place[2] for place in places(handle)) == [0, 1]

        ray.shutdown()

    assert_refused(url)
    assert all(line.startswith("INFO") for line in capfd.readouterr().err.splitlines())


def test_the_log_has_the_traceback_and_a_client_cannot_forge_its_lines(tmp_path):
    url = start({})

    @serve.deployment(logging_config={"logs_dir": str(tmp_path)})
    def fail(request):
        logging.getLogger("ray.serve").info("about to fail")
        raise ValueError(request.query_params["q"])

    serve.run(fail.bind())

    assert fetch(url, "/a%0AINFO?q=%0AINFO+forged%1B", headers={"x-request-id": "r1"}).status == 500
    (log,) = tmp_path.glob("replica_default_fail_*.log")
    wait_until(lambda: "GET /a\\nINFO 500" in log.read_text(), "the request has been logged")
    records = [line for line in log.read_text().splitlines() if not line.startswith(" ")]
    assert len(records) == 3 and all(" r1 -- " in line for line in records)
    assert "INFO forged\\x1b" in log.read_text()


@pytest.mark.parametrize("home", ["module", "script"])
def test_an_app_that_cannot_be_pickled_is_imported_by_its_replicas(tmp_path, home):
    app = """
import sqlite3
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from ray import serve

database = sqlite3.connect(":memory:")

async def answer(request):
    return PlainTextResponse(str(database.execute("select 6 * 7").fetchone()[0]))

site = serve.deployment(serve.ingress(Starlette(routes=[Route("/", answer)]))()).bind()
"""
    (tmp_path / "web.py").write_text(app)
    main = """
if __name__ == "__main__":
    import http.client
    serve.start(http_options={"port": 0})
    serve.run(site)
    connection = http.client.HTTPConnection(serve.get_url().removeprefix("http://"))
    connection.request("GET", "/")
    print(connection.getresponse().read().decode())
"""
    source = (app if home == "script" else "from web import serve, site\n") + main

    stdout, _ = run_driver(tmp_path, "import localray.compat\nlocalray.compat.install()\n" + source)

    assert stdout == "42\n"


def test_a_missing_library_is_named_with_its_extra_before_any_actor_starts(runtime, monkeypatch):
    monkeypatch.setitem(sys.modules, "httptools", None)

    with pytest.raises(ImportError, match=r"httptools is needed for Serve.*localray\[serve\]"):
        serve.start()

    assert list_actors() == []
