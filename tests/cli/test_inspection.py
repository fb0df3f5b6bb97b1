"""`localray status`, `list`, `summary`, `logs`, `stack` and `memory`."""

import asyncio
import ctypes
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import localray as ray
from localray.cluster_utils import Cluster
from localray.node.logs import LogFiles
from tests.commands import as_json, run
from tests.support import PATIENCE, wait_until

MIB = 2**20


@ray.remote
def fail():
    raise ValueError("no good")


@ray.remote
class Talker:
    def __init__(self, kept=None):
        self.kept = kept

    def say(self, *lines, err=False):
        print(*lines, sep="\n", file=sys.stderr if err else sys.stdout, flush=True)
        return os.getpid()

    def keep(self, value):
        self.kept = value


@pytest.fixture
def far():
    """A second node, and the options that put work there."""
    with Cluster(initialize_head=True, connect=True) as cluster:
        yield cluster.add_node(resources={"far": 8}), {"resources": {"far": 1}, "num_cpus": 0}


def test_status_measures_each_node(far):
    node, there = far
    ref = ray.remote(lambda: bytes(MIB)).options(**there).remote()
    ray.wait([ref], fetch_local=False)
    actors = [Talker.options(num_gpus=1).remote() for _ in range(2)]

    status = wait_until(lambda: (s := as_json("status"))["pending"] and s, "the actors wait")

    head, other = (node["usage"] for node in status["nodes"])
    assert status["nodes"][1]["node_id"] == node.node_id
    assert head["store"]["used"] == 0 and other["store"]["used"] >= MIB
    assert 0 < head["memory_used"] < head["memory_total"] and 0 <= head["cpu_percent"] <= 100
    assert status["resources"]["far"]["total"] == 8
    wait_until(lambda: f"({len(actors)} times)" in run("status"), "both are counted")
    assert "Labels: " in run("status", "-v")


def test_status_shows_the_gpus_of_a_node(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(
        "#!/bin/sh\necho '0, GPU-a, 5, 1, 2, Other'\necho '1, GPU-b, 75, 1024, 4096, Big, Fast'\n"
        "echo '2, GPU-cd, [N/A], [N/A], [N/A], Shy'"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-c")
    ray.init("local", num_cpus=1, num_gpus=2)

    shown = run("status")

    assert "GPU 1: Big, Fast, 75% busy, memory 1 GiB of 4 GiB\n" in shown
    assert "GPU GPU-c: Shy\n" in shown and "Other" not in shown


def test_list_and_summary_print_tables_and_json(runtime):
    actor = Talker.options(name="red\x1b[31m").remote()
    refs = [fail.remote(), fail.remote(), actor.say.remote()]
    ray.wait(refs, num_returns=3)

    for resource in ("actors", "jobs", "nodes", "objects", "placement-groups", "tasks", "workers"):
        assert len(run("list", resource).splitlines()) == len(as_json("list", resource)) + 1
        assert len(as_json("list", resource, "--detail")) == len(as_json("list", resource))
    failed = as_json("list", "tasks", "-f", "state=failed", "-f", "type!=ACTOR_TASK")
    assert [row["name"] for row in failed] == ["fail", "fail"] and "error_message" not in failed[0]
    assert "\n    ValueError: no good" in run("list", "tasks", "--detail")
    node_id = failed[0]["node_id"]
    assert node_id in run("list", "tasks", "--format=table") and node_id not in run("list", "tasks")
    assert "first 1" in run("list", "tasks", "--limit=1")
    assert "red\\x1b[31m" in run("list", "actors")
    assert "Did you mean 'state'" in run("list", "tasks", "-f", "stat=FAILED", status=1)
    assert "COLUMN=VALUE" in run("list", "tasks", "-f", "state==FAILED", status=2)

    assert run("summary", "tasks").splitlines()[-1].split() == ["fail", "NORMAL_TASK", "2", "-"]
    assert as_json("summary", "actors")["cluster"]["total_actors"] == 1
    refs.append(ray.put(bytes(MIB)))
    wait_until(lambda: "1 MiB" in run("summary", "objects"), "the object is counted")


@pytest.mark.parametrize(
    "command", ["list tasks", "summary tasks", "logs", "explain", "stack", "memory"]
)
def test_without_a_cluster_a_command_says_how_to_start_one(command):
    assert "localray start --head" in run(*command.split(), status=1)


def test_logs_come_from_any_node_and_outlast_their_worker_and_node(far):
    node, there = far
    actor = Talker.options(**there).remote()
    ray.get(call := actor.say.remote("oops", err=True))
    pid = ray.get(actor.say.remote("one", "two", "three"))
    ray.kill(actor)
    wait_until(lambda: run("logs").count("worker-") == 2, "both streams have arrived")

    assert run("logs", "worker", "--pid", pid) == "one\ntwo\nthree\n"
    assert run("logs", "actor", "--id", actor._actor_id.hex(), "--tail=1") == "three\n"
    assert run("logs", "task", "--id", call.task_id().hex(), "--err") == "oops\n"
    assert run("logs", "*.out", "--tail=-1", "--node-id", node.node_id[:8]) == "one\ntwo\nthree\n"
    assert f"worker-{pid}.err" in run("logs", "worker-*")
    assert run("logs", "runtime.log") == ""
    assert "No log matches" in run("logs", "nothing", status=1)
    assert "No worker with the pid 1" in run("logs", "worker", "--pid=1", status=1)
    assert node.node_id[:12] in run("logs", "--node-id=z", status=1)
    assert "Job 1 does not exist" in run("logs", "job", "--id=1", status=1)
    assert "Give one job" in run("logs", "job", status=2)

    node.kill()
    wait_until(lambda: not all(n["Alive"] for n in ray.nodes()), "the node is known to be dead")
    assert run("logs", "worker", "--pid", pid) == "one\ntwo\nthree\n"


def test_logs_can_be_followed(runtime):
    actor = Talker.remote()
    pid = ray.get(actor.say.remote("old"))
    command = [sys.executable, "-m", "localray", "logs", "actor", f"--pid={pid}", "-f"]

    with subprocess.Popen([*command, "--interval=0.02"], stdout=subprocess.PIPE) as follower:
        try:
            assert follower.stdout.readline() == b"old\n"
            actor.say.remote("new")
            assert follower.stdout.readline() == b"new\n"
        finally:
            follower.kill()


def test_only_the_files_of_the_log_directory_can_be_read(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "a.log").write_bytes(b"1\n2\n3")
    (tmp_path / "other").write_text("private")
    (tmp_path / "logs" / "link").symlink_to(tmp_path / "other")
    files = LogFiles(bytes(tmp_path / "logs"))

    assert files.read("a.log", 2).data == b"2\n3"
    for name in ("../other", str(tmp_path / "other"), "link"):
        assert files.read(name, 0) is None


def functions(pid):
    (row,) = as_json("stack", "--pid", pid)
    return row["state"], [[f["function"] for f in thread["frames"]] for thread in row["threads"]]


def test_stack_shows_threads_and_coroutines_from_where_they_enter_the_program(far, gate):
    @ray.remote
    class Server:
        async def serve(self):
            await self.linger()

        async def linger(self):
            gate.arrive()
            await asyncio.Event().wait()

    @ray.remote
    def work():
        gate.pass_through()

    node, there = far
    work.options(**there).remote()
    (task_pid,) = gate.wait_for_arrivals()
    server, idle = Server.remote(), Talker.remote()
    server.serve.remote()
    server_pid = gate.wait_for_arrivals(2)[1]

    state, (frames,) = functions(task_pid)
    assert (state, frames[:2]) == ("busy", ["work", "pass_through"])
    assert functions(server_pid) == ("busy", [["serve", "linger", "wait"]])
    assert functions(ray.get(idle.say.remote())) == ("idle", [])
    shown = run("stack", "--node-id", node.node_id)
    assert "gate.pass_through()" in shown and "linger()" not in shown
    assert f"driver (pid {os.getpid()})" in run("stack")
    assert "No driver or worker" in run("stack", "--pid=1", status=1)


def test_stack_shows_a_task_that_holds_the_gil_and_names_a_stopped_worker(far, gate):
    @ray.remote(max_retries=0)
    def hog():
        gate.arrive()
        while True:
            ctypes.PyDLL(None).sleep(10 * PATIENCE)

    hog.options(**far[1]).remote()
    (pid,) = gate.wait_for_arrivals()
    actor = Talker.remote()
    stopped = psutil.Process(ray.get(actor.say.remote()))
    stopped.suspend()
    wait_until(lambda: stopped.status() == psutil.STATUS_STOPPED, "it has stopped")

    def forced():
        rows = {row["pid"]: row for row in as_json("stack")}
        return rows[pid]["state"] == "forced" and rows

    rows = wait_until(forced, "the task holds the GIL")
    stopped.resume()

    ((frame,),) = (thread["frames"] for thread in rows[pid]["threads"])
    assert frame["function"] == "hog" and "PyDLL" in frame["source"]
    assert rows[stopped.pid]["state"] == "silent"
    assert ray.get(actor.say.remote()) == stopped.pid
    os.kill(pid, signal.SIGKILL)


@pytest.mark.init(_system_config={"lineage_pinning_enabled": True})
def test_memory_says_what_keeps_each_object(runtime):
    def block(mebibytes):
        return ray.put(np.zeros(mebibytes * MIB, np.uint8))

    def holders():
        rows = as_json("memory")["objects"]
        return {row["object_size"] // MIB: [h["kind"] for h in row["holders"]] for row in rows}

    plain, array = block(1), ray.get(block(2))
    waiting = ray.remote(len).options(name="later", num_cpus=9).remote(block(3))
    result = ray.remote(lambda _: bytes(5 * MIB)).options(name="grow").remote(block(4))
    pickle.dumps(block(6))
    unborn = Talker.options(num_cpus=9).remote(block(7))
    keeper, outer = Talker.remote(), ray.put([block(8)])
    pid, outer_id = ray.get(keeper.say.remote()), outer.hex()
    pickle.dumps(outer)
    ray.get(keeper.keep.remote([block(9)]))
    del outer
    kinds = ["ref", "mapping", "argument", "lineage", "ref", "job", "constructor", "job", "ref"]

    expected = {size: [kind] for size, kind in enumerate(kinds, 1)}
    wait_until(lambda: holders() == expected, "only the lasting holders are left")

    shown = run("memory")
    for text in (plain.hex(), result.hex(), "call of later", "run grow again", outer_id):
        assert text in shown
    assert f"the actor Talker (pid {pid}) has a ref" in shown
    assert list(holders()) == sorted(expected, reverse=True)
    assert "The other 7" in run("memory", "--n=2")
    assert "objects" not in as_json("memory", "--stats-only")
    del array, waiting, unborn
