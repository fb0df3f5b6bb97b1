"""`timeline()` gives a trace in the Trace Event Format."""

import itertools
import json
import os
import time
from collections import defaultdict

import pytest

import localray as ray
from localray.client import current
from localray.cluster_utils import Cluster


@ray.remote
def nap(seconds=0):
    time.sleep(seconds)
    return os.getpid()


def slices(events):
    return [event for event in events if event["ph"] == "X"]


def names(events, kind):
    found = (event for event in events if event["name"] == kind)
    return {(event["pid"], event.get("tid")): event["args"]["name"] for event in found}


def assert_none_overlap(events):
    """Perfetto drops a slice that overlaps another of its thread."""
    threads = defaultdict(list)
    for event in slices(events):
        threads[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    for spans in threads.values():
        assert all(a[0] < a[1] <= b[0] for a, b in itertools.pairwise(sorted(spans)))


def test_a_task_is_a_slice_on_its_workers_thread(runtime, tmp_path):
    before = time.time()
    ref = nap.options(name="siesta").remote(0.05)
    pid = ray.get(ref)

    assert ray.timeline(tmp_path / "trace.json") is None

    events = json.loads((tmp_path / "trace.json").read_text())
    (event,) = slices(events)
    assert events == ray.timeline()
    assert (event["name"], event["args"]["task_id"]) == ("siesta", ref.task_id().hex())
    assert event["dur"] >= 50_000
    assert before <= event["ts"] / 1e6 <= time.time()
    assert names(events, "thread_name")[event["pid"], event["tid"]] == f"worker pid={pid}"


def test_short_tasks_whose_replies_come_in_bunches_do_not_overlap(runtime):
    ray.get([nap.remote() for _ in range(2000)])

    events = ray.timeline()

    assert len(slices(events)) == 2000
    assert_none_overlap(events)


def test_a_concurrent_actor_gets_a_thread_for_each_call_at_once(runtime, gate):
    @ray.remote(max_concurrency=3)
    class Porter:
        def hold(self):
            gate.pass_through()

    porter = Porter.remote()
    refs = [porter.hold.remote() for _ in range(3)]
    gate.wait_for_arrivals(3)
    gate.open()
    ray.get(refs)

    events = ray.timeline()

    assert [name.split()[0] for name in names(events, "thread_name").values()] == ["Porter"] * 3
    assert_none_overlap(events)


def test_a_call_is_drawn_when_it_ran_however_late_its_caller_hears(runtime, gate):
    @ray.remote
    def tell_time():
        gate.pass_through()
        return time.time()

    ref = tell_time.remote()
    gate.wait_for_arrivals()
    with current.client.reactor.turn:
        gate.open()
        time.sleep(0.5)
    ran = ray.get(ref) * 1e6

    (event,) = slices(ray.timeline())

    assert event["ts"] < ran < event["ts"] + event["dur"] + 1000


def test_crashed_and_running_attempts_are_there(runtime, gate):
    @ray.remote(max_retries=1)
    def flaky():
        if gate.arrive() == 1:
            os._exit(1)
        gate.pass_through()

    ref = flaky.remote()
    gate.wait_for_arrivals(3)

    found = {(e["args"]["attempt"], e["args"]["state"]) for e in slices(ray.timeline())}

    assert found == {(0, "FAILED"), (1, "RUNNING")}
    gate.open()
    ray.get(ref)


def test_each_node_is_a_process():
    with Cluster() as cluster:
        nodes = [cluster.add_node(resources={name: 1}) for name in "ab"]
        ray.init(cluster.address)
        ray.get([nap.options(resources={name: 1}).remote() for name in "ab"])

        shown = set(names(ray.timeline(), "process_name").values())

        assert shown == {f"node {node.node_id[:8]}" for node in nodes}


def test_mistakes_are_named():
    with pytest.raises(RuntimeError, match="after init"):
        ray.timeline()
    with pytest.raises(TypeError, match="filename must be a path"):
        ray.timeline(1)
