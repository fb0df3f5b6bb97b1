"""The dashboard's server: how it starts and ends, whom it answers, and what it says."""

import os
import socket
import subprocess

import pytest

import localray as ray
from localray.cluster_utils import Cluster
from tests import leaks
from tests.cli.test_cli import LOCALRAY, START, localray
from tests.dashboard.site import Site
from tests.support import PATIENCE, start_driver, wait_until

pytestmark = pytest.mark.init(include_dashboard=True, dashboard_port=0)


@pytest.fixture
def site(runtime):
    return Site(runtime.dashboard_url)


@ray.remote
def echo(value):
    return value


@ray.remote
def fail(text):
    raise ValueError(text)


def test_it_is_off_by_default(leak_check):
    with ray.init(num_cpus=1) as context:
        commands = [process.cmdline() for process in leaks.marked_processes(leak_check.mark)]

    assert context.dashboard_url is None
    assert commands
    assert not any("dashboard" in command for command in commands)


def test_init_announces_it_on_loopback_whatever_the_host_and_shutdown_ends_it(capsys, leak_check):
    context = ray.init(include_dashboard=True, dashboard_host="0.0.0.0", dashboard_port=0)
    site = Site(context.dashboard_url)
    processes = leaks.marked_processes(leak_check.mark)

    listening = [c.laddr for p in processes for c in p.net_connections() if not c.raddr]

    assert listening == [("127.0.0.1", site.url.port)]
    assert ray.init(ignore_reinit_error=True).dashboard_url == context.dashboard_url
    assert not any(site.url.path.strip("/") in " ".join(p.cmdline()) for p in processes)
    ray.shutdown()
    assert site.is_gone()
    assert f"http://{context.dashboard_url} and not on 0.0.0.0" in capsys.readouterr().err


def test_a_port_that_cannot_be_used_is_named_and_nothing_is_left_running():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port in (taken.getsockname()[1], 70_000, "80"):
            with pytest.raises(ValueError, match=f"port.*{port}"):
                ray.init(num_cpus=1, include_dashboard=True, dashboard_port=port)
            assert not ray.is_initialized()


def test_it_ends_with_a_killed_driver_although_the_cluster_lasts(tmp_path):
    source = """
        import localray as ray

        print(ray.init(include_dashboard=True, dashboard_port=0).dashboard_url, flush=True)
        input()
    """
    address = ray.init(num_cpus=1)["address"]
    with start_driver(tmp_path, source, env={"RAY_ADDRESS": address}) as driver:
        site = Site(driver.stdout.readline())
        assert site.view("work")["address"] == address
        driver.kill()

    wait_until(site.is_gone, "the dashboard has ended")


def test_start_includes_it_for_as_long_as_the_cluster_lasts():
    output = localray(*START, "--include-dashboard", "--dashboard-port=0")
    site = Site(output)

    assert f"cluster at {site.view('work')['address']}" in output
    localray("stop")
    wait_until(site.is_gone, "the dashboard has ended")


def test_the_command_finds_another_programs_runtime_and_ends_with_it(tmp_path):
    assert "No cluster is running" in localray("dashboard", status=1)
    source = """
        import localray as ray

        print(ray.init(num_cpus=1)["address"], flush=True)
        input()
    """
    with start_driver(tmp_path, source) as driver:
        address = driver.stdout.readline().strip()
        command = [*LOCALRAY, "dashboard", "--port=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert Site(server.stdout.readline()).view("work")["address"] == address
            finally:
                driver.communicate("\n")
            assert server.wait(PATIENCE) == 0


def test_it_answers_only_reads_with_the_token_and_its_own_host(site):
    home = site.url.path

    for host in ("localhost:9000", "127.0.0.1", "[::1]:1"):
        assert site.request(home, Host=host)[0] == 200
    for host in ("example.invalid", "localhost.example.invalid", "127.0.0.1@example.invalid", ""):
        assert site.request(home + "work", Host=host)[0] == 403
    for path in ("/", "/work", "/page.js", home[:-2] + "/work", "//work"):
        assert site.request(path)[0] == 403
    assert site.request(home.rstrip("/"))[0] == 302
    assert site.request(home + "../server.py")[0] == 404
    assert site.request(home + "work", "POST")[0] == 501
    assert site.request(home + "work?tasks=x") == (
        400,
        "tasks must be a whole number, but got 'x'.",
    )


def test_each_wait_has_its_reason(site, gate):
    @ray.remote
    class Clerk:
        def serve(self):
            gate.pass_through()

    clerk = Clerk.remote()
    served = [clerk.serve.remote() for _ in range(3)]
    gate.wait_for_arrivals()
    stuck = [echo.options(name="stuck", resources={"disk": 1}).remote(0) for _ in range(5)]
    echo.options(name="after").remote(stuck[0])
    echo.options(name="unrecorded", resources={"tape": 1}, enable_task_events=False).remote(0)
    ray.util.placement_group([{"CPU": 9}], name="wide")

    waits = {row["Name"]: (row["Count"], row["Why"]) for row in site.rows("pending", 5)}

    assert waits["Clerk.serve"] == (2, "Earlier calls to its actor come first.")
    assert waits["after"] == (1, "Its arguments are not ready.")
    assert waits["stuck"][0] == 5
    assert "disk" in waits["stuck"][1]
    assert "tape" in waits["unrecorded"][1]
    assert "could not hold" in waits["wide"][1]
    assert site.rows("groups", 1)[0]["Bundles"] == "1 x (9 CPU)"
    gate.open()
    ray.get(served)


def test_failures_are_grouped_and_counted_once(site):
    @ray.remote
    class Broken:
        def __init__(self):
            raise KeyError("model")

    broken = Broken.remote()
    refs = [fail.remote("same") for _ in range(3)]
    site.rows("failures", 2)
    refs.append(ray.remote(max_retries=0)(lambda: os._exit(1)).options(name="crash").remote())

    rows = {row["Name"]["text"]: row for row in site.rows("failures", 3)}

    assert "KeyError: 'model'" in rows["Broken.__init__"]["Error"]["more"]
    assert rows["crash"]["Error"]["text"].startswith("WorkerCrashedError")
    assert "raise ValueError(text)" in rows["fail"]["Error"]["more"]
    wait_until(lambda: site.view("work")["totals"]["failed"] == 4, "all are counted")
    assert site.rows("failures", 1, filter="SAME")[0]["Times"] == 3
    assert site.rows("actors", 1)[0]["Death"]["text"] == "KeyError: 'model'"
    del broken


def test_nodes_show_their_bookings_their_use_and_their_death(tmp_path, monkeypatch):
    probe = tmp_path / "nvidia-smi"
    probe.write_text("#!/bin/sh\necho '0, GPU-1, 40, 1024, 4096, Model X'\n")
    probe.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with Cluster() as cluster:
        cluster.add_node(num_cpus=2, num_gpus=1)
        cluster.remove_node(cluster.add_node())
        context = ray.init(cluster.address, include_dashboard=True, dashboard_port=0)
        holder = ray.remote(num_gpus=1, num_cpus=1)(type("Holder", (), {})).remote()
        ray.get(holder.__ray_ready__.remote())

        head, dead = Site(context.dashboard_url).view("nodes")["nodes"]["rows"].values()

        assert [meter["text"] for meter in head["Booked"]] == ["1 of 2 CPU", "1 of 1 GPU"]
        assert 0 < head["Memory"]["fraction"] < 1
        assert [gpu["text"] for gpu in head["GPUs"]] == ["Model X, 40%, 1 GiB of 4 GiB"]
        assert dead["State"]["text"] == "DEAD"
        assert "Dead, because" in dead["Node"]["more"]


def test_the_timeline_has_no_more_detail_than_pixels_and_loses_no_task(site):
    ray.get([echo.remote(n) for n in range(3000)])

    def bars(**window):
        return [bar for row in site.view("timeline", **window)["rows"] for bar in row["bars"]]

    coarse = bars(width=30)
    assert sum(bar["count"] for bar in coarse) == 3000
    assert len(coarse) < 100
    start = coarse[0]["start"]
    assert bars(start=start, end=start + 1)[0]["count"] == 1
    assert not bars(filter="no such name")
