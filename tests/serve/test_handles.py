import asyncio
import dataclasses
import itertools
import os
import signal
import threading

import numpy as np
import psutil
import pytest

import localray as ray
from localray import serve
from localray.exceptions import ActorDiedError
from localray.serve.exceptions import (
    BackPressureError,
    DeploymentUnavailableError,
    RayServeException,
    RequestCancelledError,
)
from localray.serve.routing.router import Router
from tests.serve.support import pass_through, start
from tests.support import wait_until


@pytest.fixture(autouse=True)
def serving(leak_check):
    start()


@serve.deployment
class Worker:
    def __init__(self, inner=None):
        self.inner, self.running, self.most, self.cancelled = inner, 0, 0, 0

    def __call__(self, value=None):
        return os.getpid() if value is None else value

    async def hold(self, gate):
        try:
            await pass_through(gate)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return os.getpid()

    def block(self, gate):
        gate.pass_through()

    async def forward(self, gate):
        self.inner.hold.remote(gate)
        await asyncio.Event().wait()

    async def overlap(self):
        self.running += 1
        self.most = max(self.most, self.running)
        await asyncio.sleep(0.002)
        self.running -= 1

    def get(self, name):
        return getattr(self, name)

    def count(self, limit=None):
        yield from itertools.islice(itertools.count(), limit)

    async def stumble(self):
        yield 1
        raise KeyError("midway")

    def stop(self):
        raise StopIteration

    def load(self):
        model, replica = serve.get_multiplexed_model_id(), serve.get_replica_context()
        replica.set_model_ids({*replica.model_ids, model})
        return model, os.getpid()


def test_responses_compose_and_applications_arrive_as_handles_at_any_depth():
    @serve.deployment
    def double(number):
        return number * 2

    @dataclasses.dataclass
    class Parts:
        workers: dict

    @serve.deployment
    class Top:
        async def __init__(self, parts, weights, *, double):
            self.workers, self.double = parts.workers, double
            weights += 1  # Its arguments are its own to change.
            self.offset = await double.remote(int(weights[0]))

        async def __call__(self, number):
            doubled = self.double.remote(self.workers["a"].remote(number))
            return self.offset + await self.double.remote(number=doubled)

        def names(self):
            assert self.double.remote(1).result() == 2  # A sync method runs on a thread.
            return [handle.deployment_name for handle in self.workers.values()]

    shared = Worker.bind()
    parts = Parts({"a": shared, "b": shared, "c": Worker.bind()})
    top = serve.run(Top.bind(parts, np.zeros(100_000), double=double.bind()))

    assert top.remote(ray.put(10)).result() == 42
    assert top.names.remote().result() == ["Worker", "Worker", "Worker_1"]
    assert ray.get(ray.remote(lambda handle: handle.remote(1).result()).remote(top)) == 6
    assert ray.get(serve.get_app_handle("default").remote(0)._to_object_ref_sync()) == 2


def test_each_mistake_is_named(gate):
    worker = serve.run(Worker.bind())
    stream = worker.options(stream=True)

    async def block_the_loop():
        worker.remote().result()

    for mistake, kind, text in [
        (lambda: worker.get.remote("nothing").result(), AttributeError, "nothing"),
        (lambda: worker.remote(worker.get.remote("input")).result(), AttributeError, "input"),
        (lambda: worker.stop.remote().result(), RuntimeError, "StopIteration"),
        (lambda: worker.nope.remote().result(), RayServeException, "'nope' that does not exist"),
        (lambda: worker.count.remote().result(), TypeError, "stream=True"),
        (lambda: list(stream.remote()), TypeError, "did not return a generator"),
        (lambda: worker.remote(stream.count.remote(1)), RuntimeError, "cannot be passed"),
        (lambda: worker.remote([worker.remote()]).result(), Exception, "not serializable"),
        (lambda: worker.remote(threading.Lock()).result(), TypeError, "lock"),
        (lambda: asyncio.run(block_the_loop()), RuntimeError, "await response"),
        (lambda: worker.options(session_id=1), TypeError, "session_id"),
        (lambda: serve.get_app_handle("other"), RayServeException, "'other' does not exist"),
        (lambda: serve.get_deployment_handle("X", "default"), KeyError, "does not exist"),
        (lambda: serve.get_deployment_handle("Worker"), RayServeException, "application name"),
        (serve.get_replica_context, RayServeException, "within a Ray Serve deployment"),
        (serve.get_url, RayServeException, "HTTP is disabled"),
    ]:
        with pytest.raises(kind, match=text):
            mistake()
    slow = worker.hold.remote(gate)
    with pytest.raises(TimeoutError):
        slow.result(timeout_s=0.01)
    gate.open()
    assert slow.result() == worker.remote().result()


def test_streams_yield_fail_and_free_their_slot_when_dropped():
    worker = serve.run(Worker.options(max_ongoing_requests=1).bind()).options(stream=True)

    async def read():
        return [number async for number in worker.count.remote(3)]

    assert list(worker.count.remote(3)) == asyncio.run(read()) == [0, 1, 2]
    stumbling = worker.stumble.remote()
    assert next(stumbling) == 1
    with pytest.raises(KeyError, match="midway"):
        next(stumbling)
    assert next(worker.count.remote()) == 0
    endless = worker.count.remote()
    assert next(endless) == 0
    endless.cancel()
    with pytest.raises(RequestCancelledError):
        list(endless)


def test_requests_go_to_the_less_busy_replica_and_past_the_queue_are_refused(gate):
    options = {"num_replicas": 2, "max_ongoing_requests": 2, "max_queued_requests": 1}
    worker = serve.run(Worker.options(**options).bind())
    held = [worker.hold.remote(gate)]
    (busy,) = gate.wait_for_arrivals()
    assert busy not in {worker.remote().result() for _ in range(10)}

    held += [worker.hold.remote(gate) for _ in range(4)]

    with pytest.raises(BackPressureError, match="max_queued_requests=1"):
        worker.remote().result()
    assert gate.wait_for_arrivals(4).count(busy) == 2
    gate.open()
    assert len({response.result() for response in held}) == 2


def test_the_limit_holds_for_all_callers_together_and_none_starves():
    worker = serve.run(Worker.options(max_ongoing_requests=2).bind())

    @ray.remote
    def flood(handle):
        return len([response.result() for response in [handle.overlap.remote() for _ in range(40)]])

    assert ray.get([flood.remote(worker) for _ in range(3)]) == [40] * 3
    assert worker.get.remote("most").result() <= 2


def test_a_cancel_drops_what_waits_and_reaches_what_the_request_called(gate):
    outer = serve.run(Worker.options(name="Outer", max_ongoing_requests=1).bind(Worker.bind()))
    running, waiting = outer.forward.remote(gate), outer.forward.remote(gate)
    gate.wait_for_arrivals()

    for response in (waiting, running):
        response.cancel()
        with pytest.raises(RequestCancelledError):
            response.result()

    inner = outer.get.remote("inner").result()
    wait_until(lambda: inner.get.remote("cancelled").result() == 1, "the inner call is cancelled")
    assert len(gate.arrivals()) == 1


def test_a_cancelled_sync_method_keeps_its_slot_until_its_thread_is_free(gate):
    worker = serve.run(Worker.options(max_ongoing_requests=1).bind())
    blocked = worker.block.remote(gate)
    gate.wait_for_arrivals()

    blocked.cancel()

    with pytest.raises(RequestCancelledError):
        blocked.result()
    with pytest.raises(TimeoutError):
        (following := worker.remote(1)).result(timeout_s=0.2)
    gate.open()
    assert following.result() == 1


def test_a_key_or_a_model_stays_with_its_replica_and_a_broadcast_reaches_all():
    worker = serve.run(Worker.options(num_replicas=3).bind())

    def homes(handle):
        return [handle.options(session_id=f"user {n}").remote().result() for n in range(30)]

    models = [worker.options(multiplexed_model_id=m).load.remote().result() for m in "abc" * 4]

    assert homes(worker) == homes(worker) == ray.get(ray.remote(homes).remote(worker))
    assert len(set(homes(worker))) > 1
    assert len(set(models)) == len({pid for _, pid in models}) == 3
    assert len(set(worker.broadcast("__call__").results())) == 3


@pytest.mark.parametrize("is_far", [False, True], ids=["same host", "another host"])
def test_a_killed_replica_fails_only_what_it_had_started(gate, is_far, monkeypatch):
    if is_far:
        monkeypatch.setattr("localray.serve.board.Board.find", lambda path: None)
    worker = serve.run(Worker.bind())
    started = worker.hold.remote(gate)
    (pid,) = gate.wait_for_arrivals()
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == "stopped", "it has stopped")
    sent = [worker.remote() for _ in range(6)]
    stream = worker.options(stream=True).count.remote(2)

    os.kill(pid, signal.SIGKILL)

    with pytest.raises(ActorDiedError):
        started.result()
    assert pid not in [response.result() for response in sent]
    assert list(stream) == [0, 1]


def test_a_router_asks_the_controller_nothing_while_nothing_changes(monkeypatch):
    questions, ask = [], Router._ask_for_routing
    monkeypatch.setattr(Router, "_ask_for_routing", lambda *a: questions.append(a[1]) or ask(*a))
    worker = serve.run(Worker.bind())

    for number in range(100):
        assert worker.remote(number).result() == number

    assert len(questions) == 2  # The first has been answered, and the second awaits a change.


def test_a_handle_follows_its_name_through_deletion_and_shutdown():
    worker = serve.run(Worker.bind())
    assert worker.remote(1).result() == 1

    serve.delete("default")
    with pytest.raises(DeploymentUnavailableError, match="Worker"):
        worker.remote().result()
    serve.run(Worker.bind())
    assert worker.remote(2).result() == 2

    serve.shutdown()
    assert ray.util.list_named_actors(all_namespaces=True) == []
    with pytest.raises(RayServeException):
        worker.remote().result()
    start()
    serve.run(Worker.bind())
    assert worker.remote(3).result() == 3
