"""What a service meets over days: crashes, updates, bursts, rude clients and many requests."""

import asyncio
import gc
import os
import signal
import socket
import threading

import psutil
import pytest
from starlette.responses import StreamingResponse
from websockets.sync.client import connect

import localray as ray
from localray import serve
from localray.actor import ActorMethod
from localray.exceptions import RayActorError
from tests.serve.support import (
    HOT,
    Client,
    dial,
    fetch,
    handle_load,
    http_load,
    pass_through,
    replica_states,
    start,
    wait_for_replicas,
    write_certificate,
)
from tests.support import PATIENCE, wait_for_exit, wait_until


@pytest.fixture(params=["lent", "relayed"])
def url(request, leak_check, tmp_path):
    return start(write_certificate(tmp_path) if request.param == "relayed" else {})


@serve.deployment
class Service:
    def __init__(self, text="v1", gate=None, inner=None):
        self.text, self.gate, self.inner = text, gate, inner

    async def __call__(self, request=None):
        match request and request.url.path:
            case "/crash":
                self.crash()
            case "/hold":
                await pass_through(self.gate)
            case "/fail":
                raise ValueError("as asked")
            case "/endless":
                return StreamingResponse(self.endless())
            case "/inner":
                items = self.inner.options(stream=True).twice.remote()
                return [await self.inner.remote(), *[item async for item in items]]
            case "/pid":
                return os.getpid()
        return self.text

    def pid(self):
        return os.getpid()

    def crash(self):
        self.gate.arrive()
        os._exit(1)

    async def crash_async(self):
        self.crash()

    async def crash_streaming(self):
        yield self.crash()

    async def endless(self):
        while True:
            yield bytes(2**16)

    def twice(self):
        yield from [self.text] * 2


def test_a_request_that_crashes_its_replica_is_never_run_again(url, gate):
    serve.run(Service.bind("v1", gate))

    for count in (1, 2):
        with Client(url) as client:
            assert {client.text() for _ in range(1 + HOT * (count - 1))} == {"v1"}
            assert client.ask("/crash").status == 500
        assert len(gate.arrivals()) == count


@pytest.mark.parametrize("is_far", [False, True], ids=["same host", "another host"])
def test_a_call_that_crashes_its_replica_is_never_run_again(gate, is_far, monkeypatch):
    start()
    if is_far:
        monkeypatch.setattr("localray.serve.board.Board.find", lambda path: None)
    handle = serve.run(Service.bind("v1", gate))

    with pytest.raises(RayActorError):
        handle.crash_async.remote().result(timeout_s=PATIENCE)
    with pytest.raises(RayActorError):
        list(handle.options(stream=True).crash_streaming.remote())

    assert len(gate.arrivals()) == 2


def test_an_update_drains_the_old_replica_while_the_new_one_serves(url, gate):
    serve.run(Service.bind("v1", gate))
    with Client(url) as slow, http_load(url) as load:
        slow.send("/hold")
        (old,) = gate.wait_for_arrivals()

        serve.run_many([serve.RunTarget(Service.bind("v2"))], wait_for_applications_running=False)

        load.wait_for("v2", 20)
        assert replica_states("Service") == {"RUNNING": 1, "STOPPING": 1}
        gate.open()
        assert slow.answer().body == b"v1"
        wait_for_exit(old)
        assert slow.text() == "v2"
    assert not load.errors


def test_a_request_that_outlasts_the_graceful_timeout_ends_with_its_replica(url, gate):
    serve.run(Service.options(graceful_shutdown_timeout_s=0.1).bind("v1", gate))
    with Client(url) as client:
        client.send("/hold")
        gate.wait_for_arrivals()

        serve.delete("default")

        assert client.answer().status == 500


def test_no_request_fails_while_replicas_come_and_go(url):
    """The policy ignores the load, so replicas are stopped in the midst of requests."""

    def restless(context):
        is_settled = context.current_num_replicas == context.target_num_replicas
        wanted = {0: 1, 1: 2, 2: 1}[context.target_num_replicas]
        return wanted if is_settled else context.target_num_replicas, {}

    scaling = {"min_replicas": 0, "max_replicas": 2, "upscale_delay_s": 0, "downscale_delay_s": 0}
    scaling |= {"look_back_period_s": 0.1, "policy": {"policy_function": restless}}
    handle = serve.run(Service.options(autoscaling_config=scaling).bind())

    with http_load(url, path="/pid") as over_http, handle_load(handle) as direct:
        wait_until(lambda: len(set(over_http.answers)) > 3 or over_http.errors, "some have gone")

    assert not over_http.errors and not direct.errors


def test_a_call_that_is_overtaken_on_its_way_to_a_stopping_replica_goes_to_the_next(monkeypatch):
    start()
    handle = serve.run(Service.bind("v1"))
    assert handle.remote().result(timeout_s=PATIENCE) == "v1"
    remote = ActorMethod.remote

    def linger(method, *args):
        monkeypatch.setattr(ActorMethod, "remote", remote)
        old = handle.pid.remote().result(timeout_s=PATIENCE)
        serve.run(Service.bind("v2"))
        wait_for_exit(old)
        return remote(method, *args)

    caller = threading.current_thread()
    monkeypatch.setattr(
        ActorMethod,
        "remote",
        lambda *args: linger(*args) if threading.current_thread() is caller else remote(*args),
    )

    assert handle.remote().result(timeout_s=PATIENCE) == "v2"


@pytest.mark.parametrize("sizes", [[64 * 2**20], [90_000] * 100], ids=["stored", "inline"])
def test_a_replica_is_not_ended_before_its_last_replies_have_left(gate, sizes):
    start()

    @serve.deployment(max_ongoing_requests=len(sizes))
    async def large(size):
        await pass_through(gate)
        return bytes(size)

    @ray.remote
    class Caller:
        def send(self, handle):
            self.responses = [handle.remote(size) for size in sizes]
            return os.getpid()

        def sizes(self):
            return [len(each.result(timeout_s=PATIENCE)) for each in self.responses]

    caller = Caller.remote()
    pid = ray.get(caller.send.remote(serve.run(large.bind())), timeout=PATIENCE)
    replica, *_ = gate.wait_for_arrivals(len(sizes))
    serve.run_many([serve.RunTarget(Service.bind("v2"))], wait_for_applications_running=False)
    wait_until(lambda: set(replica_states("large")) == {"STOPPING"}, "it drains")

    os.kill(pid, signal.SIGSTOP)  # So the replies do not fit in its socket.
    try:
        gate.open()
        psutil.wait_procs([psutil.Process(replica)], timeout=1)
    finally:
        os.kill(pid, signal.SIGCONT)

    assert ray.get(caller.sizes.remote(), timeout=PATIENCE) == sizes
    wait_for_exit(replica)


def test_a_request_that_comes_as_the_last_replica_goes_is_answered(url):
    scaling = {"min_replicas": 0, "downscale_delay_s": 0, "look_back_period_s": 0.05}
    serve.run(Service.options(autoscaling_config=scaling).bind())

    with Client(url) as client:
        pids = set()
        while len(pids) < 3:
            pids.add(client.text("/pid"))
            wait_until(lambda: "RUNNING" not in replica_states("Service"), "it is being stopped")

    wait_for_replicas("Service", 0)


def test_a_client_that_stops_reading_loses_the_only_slot():
    url = start({"client_timeout_s": 0.5})
    serve.run(Service.options(max_ongoing_requests=1).bind())

    with dial(url) as stalled:
        stalled.sendall(b"GET /endless HTTP/1.1\r\nhost: x\r\n\r\n")
        assert stalled.recv(1, socket.MSG_PEEK)

        assert fetch(url).body == b"v1"


def test_a_stream_that_never_waits_lets_other_calls_in_and_can_be_cancelled():
    start()

    @serve.deployment
    class Tokens:
        is_streaming = False

        async def __call__(self):
            return self.is_streaming

        async def endless(self):
            self.is_streaming = True
            try:
                while True:
                    yield bytes(1000)
            finally:
                self.is_streaming = False

    handle = serve.run(Tokens.bind())
    next(stream := handle.options(stream=True).endless.remote())

    for _ in range(5):
        assert handle.remote().result(timeout_s=PATIENCE)
    stream.cancel()
    wait_until(lambda: not handle.remote().result(), "the generator has been closed")


def test_a_websocket_that_leaves_frees_its_slot_or_its_place_in_the_queue(gate):
    url = start({"client_timeout_s": 0.5})

    async def notifier(scope, receive, send):
        if scope["type"] == "websocket":
            gate.arrive()
            await send({"type": "websocket.accept"})
            await asyncio.Event().wait()

    serve.run(serve.deployment(serve.ingress(notifier)(), max_ongoing_requests=1).bind())
    address = url.replace("http", "ws")

    with connect(address, proxy=None), pytest.raises(TimeoutError):
        connect(address, proxy=None, open_timeout=0.2)

    with connect(address, proxy=None, open_timeout=PATIENCE):
        assert len(gate.arrivals()) == 2


def test_requests_that_wait_follow_their_route_to_an_ingress_of_another_name(gate):
    url = start({})
    serve.run(Service.options(max_ongoing_requests=1).bind("v1", gate))
    with Client(url) as running, Client(url) as waiting:
        running.send("/hold")
        gate.wait_for_arrivals()
        waiting.send()

        renamed = serve.RunTarget(Service.options(name="Renamed").bind("v2"))
        serve.run_many([renamed], wait_for_applications_running=False)

        assert waiting.answer().body == b"v2"
        gate.open()
        assert running.answer().body == b"v1"


def test_requests_leave_no_object_and_no_descriptor_behind(url):
    quiet = Service.options(logging_config={"log_level": "CRITICAL"})
    handle = serve.run(quiet.bind("v1", None, quiet.options(name="Inner").bind("inner")))
    names = [each for each in ray.util.list_named_actors(True) if "LAUNCHER" not in each["name"]]
    actors = [ray.get_actor(**each) for each in names]
    rounds = 40

    def exercise():
        with Client(url) as kept:
            for _ in range(rounds):
                assert kept.text() == handle.remote().result() == "v1"
                assert kept.text("/inner") == '["inner","inner","inner"]'
                assert fetch(url, "/fail").status == 500
                with Client(url) as leaving:
                    leaving.send("/endless")
                    leaving.response().close()

    def count(_):
        gc.collect()
        return len(gc.get_objects()), psutil.Process().num_fds()

    def counts():
        return ray.get([actor.__ray_call__.remote(count) for actor in actors])

    exercise()
    counts()
    before = counts()
    exercise()
    between = counts()
    exercise()

    def is_level(earlier, later):
        return later[0] - earlier[0] < rounds and later[1] - earlier[1] <= 2

    def is_flat():
        """A leak shows in both halves. What is set up on first need, under load, shows in one."""
        series = list(zip(before, between, counts(), strict=True))
        print(series)  # Shown if the test fails.
        return all(is_level(a, b) or is_level(b, c) for a, b, c in series)

    assert len(actors) == 4
    wait_until(is_flat, "the last connections have been closed")
