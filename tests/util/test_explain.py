"""`localray.util.explain` and `localray explain`."""

import asyncio
import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import localray as ray
from localray.util import explain
from localray.util.state.explaining import follow
from localray.util.state.waits import Step
from tests.commands import as_json, run
from tests.support import PATIENCE, wait_until


@ray.remote
def hold(gate):
    gate.pass_through()


@ray.remote
def echo(*values):
    return values


@ray.remote
def fetch(refs):
    return ray.get(refs)


@ray.remote
class Peer:
    def __init__(self, gate=None):
        if gate:
            gate.pass_through()

    def hold(self, gate):
        gate.pass_through()

    def ping(self, *_):
        return os.getpid()

    def ask(self, other, gate=None, timeout=None):
        if gate:
            gate.pass_through()
        return ray.get(other.ping.remote(), timeout=timeout)

    def ask_aside(self, other, gate):
        ThreadPoolExecutor().submit(ray.get, other.ping.remote())
        gate.pass_through()


def explained(ref, *phrases):
    """The lines of the explanation, once the last one has all of these phrases."""

    def lines():
        seen[:] = explain(ref).splitlines()
        return all(phrase in seen[-1] for phrase in phrases)

    seen = []
    wait_until(lines, seen)
    return seen


def test_a_ref_that_is_ready_needs_no_explanation(runtime):
    failed = ray.remote(lambda: 1 / 0).remote()
    with pytest.raises(ZeroDivisionError):
        ray.get(failed)

    assert explain(ray.put(1)) == explain(ray.put(bytes(2**20))) == "It is ready."
    assert "error" in explain(failed)
    assert ray.get(ray.remote(lambda refs: explain(refs[0])).remote([ray.put(1)])) == "It is ready."
    with pytest.raises(TypeError, match="expected an ObjectRef"):
        explain([failed])


def test_it_follows_arguments_and_gets_to_a_resource_that_no_node_has(runtime, gate):
    impossible = echo.options(name="train", num_gpus=1).remote()
    ref = echo.remote(hold.remote(gate), fetch.remote([impossible]))

    first, second, third = explained(ref, "train", "no node can hold it")

    assert "echo" in first and "waits for 2 arguments" in first
    assert "fetch" in second and "waits for an object" in second
    assert "needs {CPU: 1, GPU: 1}" in third


@pytest.mark.init(resources={"disk": 1})
def test_it_names_who_holds_a_resource(runtime, gate):
    hold.options(name="hog", resources={"disk": 1}, enable_task_events=False).remote(gate)
    (pid,) = gate.wait_for_arrivals()
    wanted = echo.options(resources={"disk": 1}).remote()

    first, second = explained(wanted, "hog", "is running")
    assert "hog" in first and f"in pid {pid} holds {{disk: 1}}" in first
    assert f"pid {pid}" in second

    gate.open()
    ray.get(wanted)
    actor = Peer.options(resources={"disk": 1}).remote()
    pid = ray.get(actor.ping.remote())
    explained(echo.options(resources={"disk": 1}).remote(), f"actor Peer in pid {pid} holds")


def test_it_explains_each_thing_that_an_actor_call_can_wait_for(runtime, new_gate):
    constructor, method = new_gate(), new_gate()
    actor = Peer.remote(constructor)
    first = actor.hold.remote(method)
    assert "actor to start" in explained(first, "running its constructor")[0]

    constructor.open()
    method.wait_for_arrivals()
    others_call = ray.get(ray.remote(lambda: [actor.ping.remote()]).remote())[0]
    assert "busy with another call" in explained(others_call, "Peer.hold", "is running")[0]

    actor.ping.remote(echo.options(num_cpus=9).remote())
    assert "an earlier call" in explained(actor.ping.remote(), "no node can hold it")[0]

    unborn = Peer.remote(echo.options(num_cpus=9).remote())
    assert "waits for an argument" in explained(unborn.ping.remote(), "no node can hold it")[1]


def test_a_concurrent_actor_is_busy_only_at_its_limit(runtime, gate):
    actor = Peer.options(max_concurrency=2).remote()
    refs = [actor.hold.remote(gate) for _ in range(3)]
    gate.wait_for_arrivals(2)

    assert len(explained(refs[1], "is running")) == 1
    assert "busy with 2 calls" in explained(refs[2], "is running")[0]


def test_it_explains_a_pending_placement_group(runtime):
    group = ray.util.placement_group([{"CPU": 9}], name="wide")
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)

    explained(echo.options(scheduling_strategy=strategy).remote(), "group wide needs [{CPU: 9}]")
    explained(group.ready(), "ready()", "group wide needs [{CPU: 9}]")


def test_it_names_the_actors_that_keep_a_group_waiting(runtime):
    holder = Peer.options(num_cpus=1).remote()
    ray.get(holder.__ray_ready__.remote())
    group = ray.util.placement_group([{"CPU": 1}] * 2)

    explained(group.ready(), "ready()", "including 1 x actor Peer")


def test_actors_that_wait_for_each_other_are_a_deadlock(runtime, gate):
    one, two = Peer.remote(), Peer.remote()
    ref, _ = one.ask.remote(two, gate), two.ask.remote(one, gate)
    gate.wait_for_arrivals(2)
    gate.open()

    explained(echo.remote(ref), "This is a deadlock: step 5 waits for step 2")
    assert as_json("explain", repr(ref))[0]["cause"] == "deadlock"


@pytest.mark.init(num_gpus=1)
def test_a_task_that_holds_what_its_child_needs_is_a_deadlock(runtime):
    parent = ray.remote(num_gpus=1)(lambda: ray.get(echo.options(num_gpus=1).remote()))

    assert "holds {GPU: 1}" in explained(parent.remote(), "deadlock: step 2 waits for step 1")[1]


def test_a_get_that_blocks_an_event_loop_is_found(runtime):
    @ray.remote
    class Server:
        async def ping(self):
            await asyncio.Event().wait()

        async def politely(self, other):
            await other.ping.remote()

        async def rudely(self, other):
            ray.get(other.ping.remote())

    server = Server.remote()
    assert len(explained(server.politely.remote(server), "Server.ping", "is running")) == 2
    assert "blocks the event loop" in explained(server.rudely.remote(server), "deadlock")[1]


def test_a_cycle_that_can_end_is_no_deadlock(runtime, gate):
    one, two = Peer.remote(), Peer.remote()

    explained(one.ask.remote(one, timeout=10 * PATIENCE), "This is a cycle")
    explained(two.ask_aside.remote(two, gate), "This is a cycle")


def test_a_worker_that_holds_the_gil_is_named(runtime, gate):
    @ray.remote(max_retries=0)
    def hog():
        gate.arrive()
        ctypes.PyDLL(None).sleep(10 * PATIENCE)

    ref = hog.remote()
    (pid,) = gate.wait_for_arrivals()

    explained(ref, f"pid {pid}", "does not answer", "localray stack")
    os.kill(pid, signal.SIGKILL)


def test_the_command_starts_from_what_the_driver_waits_for(runtime):
    assert run("explain") == "No call is unfinished.\n"
    stuck = echo.options(name="stuck", num_cpus=9).remote()
    many = [echo.options(name="many", num_gpus=1).remote() for _ in range(50)]
    actor = Peer.options(num_cpus=9).remote()

    with ThreadPoolExecutor() as pool:
        pool.submit(ray.wait, [stuck])
        try:
            wait_until(lambda: "The driver" in run("explain"), "the driver waits")
            chains = as_json("explain")
        finally:
            ray.cancel(stuck)

    kinds = [[step["kind"] for step in chain["steps"]] for chain in chains]
    assert kinds == [["waiting", "infeasible"], ["infeasible"], ["infeasible"]]
    assert "many" in run("explain", many[7].task_id().hex())
    assert "The actor Peer" in run("explain", actor._actor_id.hex())
    assert "No caller knows" in run("explain", stuck.hex())
    assert "whole hex id" in run("explain", "abc", status=2)


def test_the_command_names_the_runtimes_of_other_programs(runtime, monkeypatch):
    monkeypatch.setattr("localray.transport.discovery.own_clusters", list)  # As for a stranger.

    address = run("explain", status=1).rpartition("(newest first): ")[2].strip()

    assert address == ray.get_runtime_context().gcs_address
    assert run("explain", "--address", address) == "No call is unfinished.\n"


def graph(**waits):
    """Each name waits for so many of some others."""
    steps = {
        name.encode(): Step("waiting", name, [other.encode() for other in others], needed)
        for name, (needed, others) in waits.items()
    }
    return lambda id: steps.get(id, Step("running", id.decode()))


@pytest.mark.parametrize(
    ("waits", "path", "cause"),
    [
        ({"a": (2, "rb"), "b": (1, "a")}, "ab", "deadlock"),
        ({"a": (1, "br"), "b": (1, "b")}, "ar", "running"),
        ({"a": (1, "b"), "b": (1, "ar")}, "abr", "running"),
        ({"a": (2, "brc"), "b": (1, "b"), "c": (1, "a")}, "ab", "deadlock"),
        ({"a": (0, "b"), "b": (1, "b")}, "ab", "deadlock"),
        ({"a": (0, "b"), "b": (1, "a")}, "ab", "cycle"),
    ],
)
def test_the_chain_goes_where_the_trouble_is(waits, path, cause):
    chain = follow(graph(**waits), b"a")

    assert (b"".join(chain.steps).decode(), chain.cause) == (path, cause)


def test_a_long_chain_is_shown_by_its_ends():
    chain = follow(graph(**{str(n): (1, [str(n + 1)]) for n in range(5000)}), b"0")

    lines = str(chain).splitlines()
    assert (len(lines), lines[10], lines[-1]) == (21, "(4981 more steps)", "5001. 5000")
