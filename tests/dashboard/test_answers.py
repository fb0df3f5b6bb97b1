"""The questions that people bring to the dashboard, and what its server answers."""

import os
import signal
import time

import numpy as np
import pytest

import localray as ray
from localray.cluster_utils import Cluster
from localray.dashboard.logs import excerpt
from localray.protocol.messages import LogPiece
from localray.util import state
from localray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from tests.dashboard.site import Site
from tests.support import start_driver

MIB = 2**20

pytestmark = pytest.mark.init(include_dashboard=True, dashboard_port=0)


@pytest.fixture
def site(runtime):
    return Site(runtime.dashboard_url)


def names(rows):
    return [row["Name"]["text"] for row in rows]


def mib(size):
    return round(float(size.removesuffix(" MiB")))


def test_the_store_has_what_only_arrays_hold_and_a_total_for_each_holder(site):
    @ray.remote
    class Keeper:
        def keep(self, refs):
            self.refs = refs

    arrays = [ray.get(ray.put(np.zeros(size * MIB, np.uint8))) for size in (6, 5)]
    ref, keeper = ray.put(np.zeros(8 * MIB, np.uint8)), Keeper.options(name="attic").remote()
    ray.get(keeper.keep.remote([ref]))
    arrays.append(ray.get(ref))

    driver, attic = site.rows("holders", 2, that=lambda row: "pid=" in str(row["Holder"]))
    objects = site.table("objects")

    assert driver["Holder"]["text"] == f"driver pid={os.getpid()}"
    assert [(row["Objects"], mib(row["Total"])) for row in (driver, attic)] == [(3, 19), (1, 8)]
    assert [mib(row["Size"]) for row in objects] == [8, 6, 5]
    assert objects[0]["Object"] == ref.hex() and "an array views it" in objects[1]["Held by"]
    assert mib(site.view("store")["totals"]["stored"]) == 19
    assert [mib(row["Size"]) for row in site.table("objects", filter="attic")] == [8]


def test_the_slowest_lead_to_their_logs_and_crashes_do_not_lower_the_mean(site, gate):
    @ray.remote(max_retries=0)
    def work(kind):
        if kind == "slow":
            print("this one is slow")
            gate.pass_through()
        elif kind == "crash":
            os._exit(1)

    slow = work.remote("slow")
    (pid,) = gate.wait_for_arrivals()
    ray.get([work.remote("quick") for _ in range(300)])
    site.rows("slowest", 1, that=lambda row: row["State"]["text"] == "RUNNING", slowest=1)
    gate.open()
    ray.wait([work.options(name="risky").remote(k) for k in ("crash", "crash", "")], num_returns=3)

    (row,) = site.rows(
        "slowest", 1, that=lambda r: r["State"]["text"] == "FINISHED", slowest=1, filter="work"
    )
    (risky,) = site.rows(
        "tasks", 1, that=lambda r: r["Failed"] + r["Finished"] == 3, filter="risky"
    )

    assert (row["Task"], row["Worker"]["text"]) == (slow.task_id().hex(), f"worker pid={pid}")
    assert site.lines_of(row["Log"][0])["text"] == "this one is slow\n"
    assert risky["Mean"] == risky["Longest"]["text"] == risky["Total"]


def test_a_worker_that_died_at_work_is_not_hidden_behind_idle_actors(site):
    idle = ray.remote(type("Idle", (), {"greet": lambda self: None})).remote()
    ray.get(idle.greet.remote())
    ray.wait([ray.remote(max_retries=0)(lambda: os._exit(1)).remote()])
    site.rows("failures", 1)

    rows = site.view("timeline")["rows"]

    assert [row["title"].split()[0] for row in rows] == ["worker", "Idle"]


def test_each_error_has_a_row_named_by_its_class_and_all_cancels_share_one(site, gate):
    @ray.remote
    def fail(error):
        raise error

    errors = [
        kind(f"{first}\nSee the docs.") for kind, first in [(ValueError, "a"), (OSError, "a")]
    ]
    errors += [ValueError("b" * 5000 + "\nSee the docs."), *map(LookupError, range(20))]
    refs = list(map(fail.remote, errors))
    ray.wait(refs, num_returns=len(refs))
    refs.append(fail.options(name="after").remote(refs[0]))
    cancelled = [ray.remote(gate.pass_through).options(name="gated").remote() for _ in range(6)]
    gate.wait_for_arrivals(2)
    for ref in reversed(cancelled):
        ray.cancel(ref)

    site.wait(lambda: site.view("work")["totals"]["failed"] == 30, "all have failed")
    *rows, cancels = site.table("failures")

    assert (cancels["Error"]["text"], cancels["Times"]) == ("TaskCancelledError", 6)
    assert {row["Error"]["text"].partition(": ")[0]: row["Times"] for row in rows} == {
        "An argument failed": 1,
        "LookupError": 20,
        "OSError": 1,
        "ValueError": 1,
    }
    headlines = sorted(row["Error"]["text"] for row in rows)
    assert headlines[0] == "An argument failed: ValueError: a"
    assert headlines[1].endswith("(and 19 more like it)")
    assert [text[:13] for text in headlines[2:]] == ["OSError: a", "ValueError: a", "ValueError: b"]


def test_the_busy_come_first_and_a_pid_or_a_name_finds_all_that_is_its_own(site, gate):
    @ray.remote
    class Clerk:
        def greet(self):
            print("hello")
            return os.getpid()

        def fail(self):
            raise ValueError

        def serve(self):
            gate.pass_through()

    clerks = [Clerk.options(name=f"desk-{letter}").remote() for letter in "abc"]
    *_, pid = ray.get([clerk.greet.remote() for clerk in clerks])
    refs = [clerks[-1].fail.remote(), clerks[-1].serve.remote(), clerks[-1].serve.remote()]
    refs.append(ray.remote(gate.pass_through).options(name="chore").remote())
    gate.wait_for_arrivals(2)
    site.wait(lambda: site.view("work")["totals"]["running"] == 2, "both are seen to run")

    titles = {row["title"] for row in site.view("timeline", timeline=2)["rows"]}
    assert {title.partition(" pid")[0] for title in titles} == {"Clerk 'desk-c'", "worker"}
    assert site.table("actors", actors=1)[0]["Name"] == "desk-c"
    for filter in ("DESK-C", str(pid), f"pid={pid}", clerks[-1]._actor_id.hex()):
        tasks = site.table("tasks", filter=filter)
        assert sorted(names(tasks)) == ["Clerk.fail", "Clerk.greet", "Clerk.serve"]
        assert sum(row["Finished"] for row in tasks) == 1
        assert names(site.table("failures", filter=filter)) == ["Clerk.fail"]
        assert [row["Count"] for row in site.table("pending", filter=filter)] == [1]
        assert [row["Name"] for row in site.table("actors", filter=filter)] == ["desk-c"]
        assert len(site.view("timeline", filter=filter)["rows"]) == 1
        (started,) = site.rows("events", 1, filter=filter)
        assert started["Event"] == "Actor Clerk 'desk-c' has started."
        (label,) = site.view("logs", filter=filter)["choices"].values()
        assert label.startswith(f"Clerk 'desk-c' pid={pid}")
    assert len(site.table("tasks", filter=os.getpid())) == 4
    assert names(site.table("tasks", filter=refs[-1].task_id().hex())) == ["chore"]


def test_equal_tasks_have_their_own_reasons_and_a_dead_nodes_work_remains(gate):
    @ray.remote(max_retries=0)
    def work():
        print("working")
        gate.pass_through()

    @ray.remote(max_retries=0, num_cpus=0, resources={"far": 1})
    def delegate():
        ray.get(work.options(name="delegated", resources={"tape": 1}).remote())

    with Cluster() as cluster:
        cluster.add_node(num_cpus=1)
        node = cluster.add_node(num_cpus=1, resources={"far": 1})
        context = ray.init(cluster.address, include_dashboard=True, dashboard_port=0)
        site, group = (
            Site(context.dashboard_url),
            ray.util.placement_group([{"CPU": 9}], name="big"),
        )
        there = work.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.node_id, False)
        )
        grouped = work.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group))
        refs = [there.remote(), there.remote(), grouped.remote(), delegate.remote()]
        gate.wait_for_arrivals()

        rows = site.rows("pending", 4, that=lambda row: "next for" not in row["Why"])
        assert {row["Needs"]: row["Why"] for row in rows if row["Name"].endswith("work")} == {
            f"1 CPU on the node {node.node_id[:8]}": "Running tasks hold those resources.",
            "1 CPU in the group big": "Its placement group has not been placed.",
        }
        site.wait(lambda: site.view("logs")["text"], "its output has arrived")
        site.rows("tasks", 1, filter="delegated")
        node.kill()

        (orphan,) = site.rows("failures", 1, filter="delegated")
        (died,) = site.rows("failures", 1, filter=refs[0].task_id().hex())
        log = site.lines_of(died["Log"][0])
        assert "Its caller, worker pid=" in orphan["Error"]["text"]
        assert "has died" in orphan["Error"]["text"] and "has died" in died["Error"]["more"]
        assert log["text"] == "working\n" and "has died" in log["note"]
        site.rows("events", 1, that=lambda row: "has died" in str(row["Event"]), events=1)
        death, arrival = site.table("events", filter=node.node_id[:8])
        assert (death["Severity"]["text"], arrival["Severity"]["text"]) == ("ERROR", "INFO")


@pytest.mark.parametrize("ending", ["exits", "is killed"])
def test_a_program_is_remembered_while_it_is_silent_and_once_it_has_ended(site, tmp_path, ending):
    source = """
        import time
        import localray as ray

        ray.init()
        nap = ray.remote(lambda: (print("napping"), time.sleep(600)))
        refs = [nap.options(name="nap", num_cpus=2).remote() for _ in range(3)]
        input()
    """
    address = ray.get_runtime_context().gcs_address
    with start_driver(tmp_path, source, env={"RAY_ADDRESS": address}) as driver:
        title = f"driver pid={driver.pid}"
        try:
            assert "napping" in driver.stdout.readline()
            if ending == "exits":  # Nobody has looked so far.
                driver.communicate("\n")
                assert len(state.list_tasks(filters=[("error_type", "=", "WORKER_DIED")])) == 3
            else:
                site.rows("tasks", 1, that=lambda row: (row["Running"], row["Waiting"]) == (1, 2))
                driver.send_signal(signal.SIGSTOP)  # It is as silent as if it held the GIL.
                heard = site.wait(
                    lambda: dict(site.view("work")["silent"]).get(title), "it is silent"
                )
                work = site.view("work")
                assert heard < time.time()
                assert (work["totals"]["running"], work["totals"]["waiting"]) == (1, 2)
        finally:
            driver.kill()

    (row,) = site.rows("failures", 1, that=lambda row: row["Times"] == 3)
    work = site.view("work")

    assert row["Error"]["text"] == "Its program ended before it did."
    assert site.lines_of(row["Log"][0])["text"] == "napping\n"
    assert title not in dict(work["silent"])
    assert (work["totals"]["running"], work["totals"]["waiting"]) == (0, 0)
    site.rows("jobs", 1, that=lambda job: job["State"]["text"] == "ENDED", filter=driver.pid)


def test_an_excerpt_joins_lines_across_pieces_and_says_what_it_leaves_out():
    def pieces(start):
        return [
            LogPiece(b"ree\nfour", start + 18, start),
            LogPiece(b"one\ntwo\nth", start + 10, start),
        ]

    assert excerpt(pieces(0), "", 9) == ("one\ntwo\nthree\nfour\n", False, "")
    assert excerpt(pieces(0), "", 2) == ("three\nfour\n", True, "These are the last 2 lines.")
    assert excerpt(pieces(2048), "T", 9) == (
        "two\nthree\n",
        False,
        "The first 2 KiB of this log are no longer held.",
    )
    endless = (LogPiece(b"x" * MIB, end * MIB, 0) for end in range(99, 0, -1))
    assert "covers the last 8 MiB" in excerpt(endless, "", 9).note
