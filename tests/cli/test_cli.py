"""`localray start`, `stop` and `status`. Each test sees only the clusters in its own temp root."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import localray as ray
from localray.cluster.admin import Admin
from localray.cluster_utils import Cluster
from localray.util import state
from localray.util.state.report import status_report
from tests import leaks
from tests.support import PATIENCE, wait_until

LOCALRAY = [sys.executable, "-m", "localray"]
START = ["start", "--head", "--port=0", "--num-cpus=1", "--node-ip-address=127.0.0.1"]


def localray(*arguments, status=0, **variables):
    command, env = [*LOCALRAY, *arguments], os.environ | variables
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=env)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


def start(*options):
    return localray(*START, *options).splitlines()[0].split()[-1]


@pytest.fixture
def blocking():
    """The process of `start --block`, and its cluster's address."""
    with subprocess.Popen(
        [*LOCALRAY, *START, "--block"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job, which this run may be, ignores SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        yield process, process.stdout.readline().split()[-1]
        process.kill()


def test_a_started_cluster_has_its_shape_and_lasts_until_it_is_stopped(tmp_path, leak_check):
    address = start(
        '--resources={"disk": 2}',
        "--labels=zone=a,kind=ssd",
        "--num-gpus=0",
        f"--object-store-memory={2**26}",
        f"--temp-dir={tmp_path}",
        "--disable-usage-stats",
        "--include-dashboard=false",
    )

    with ray.init() as context:
        assert context["address"] == address
        assert ray.get(ray.remote(resources={"disk": 2})(lambda: 7).remote()) == 7
        (node,) = ray.nodes()
    assert node["Resources"].items() >= {"CPU": 1, "object_store_memory": 2**26}.items()
    assert node["Labels"].items() >= {"zone": "a", "kind": "ssd"}.items()
    assert "disk: 0 of 2" in localray("status")

    assert address in localray("stop", "--force")
    assert not list(leak_check.temp.glob("localray-*"))
    assert list(tmp_path.glob("session_*/logs/runtime.log"))
    assert address in localray("status", "--address", address, status=1)
    assert address in localray("stop", "--address", address, status=1)


def test_stop_ends_only_the_chosen_cluster():
    first, second, third = start(), start(), start()

    refusal = localray("stop", status=1)
    assert all(address in refusal for address in (first, second, third))
    localray("stop", "--address", first)
    localray("stop", RAY_ADDRESS=third)

    for address in (first, third):
        with pytest.raises(ConnectionError):
            state.list_nodes(address)
    with ray.init(second):
        assert ray.get(ray.remote(lambda: 7).remote()) == 7
    assert second in localray("stop")


def test_stop_leaves_the_private_runtime_of_a_program_alone(runtime):
    assert "No cluster" in localray("stop")
    assert ray.get(ray.remote(lambda: 7).remote()) == 7


def test_a_port_serves_one_cluster_at_a_time():
    address = start()
    port = f"--port={address.rpartition(':')[2]}"

    assert f"{address} is in use" in localray(*START, port, status=1)
    localray("stop")
    assert start(port) == address
    localray("stop")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_blocking_cluster_ends_with_its_command(blocking, leak_check, number):
    process, address = blocking
    assert len(state.list_nodes(address)) == 1

    process.send_signal(number)

    assert process.wait(PATIENCE) == (-number if number == signal.SIGKILL else 0)
    wait_until(lambda: not leaks.marked_processes(leak_check.mark), "the cluster has ended")


def test_stop_releases_a_blocking_command(blocking):
    localray("stop")

    assert blocking[0].wait(PATIENCE) == 0


def test_a_blocking_command_fails_when_control_dies(blocking):
    process, _ = blocking
    (control,) = psutil.Process(process.pid).children()

    control.kill()

    assert process.wait(PATIENCE) == 1
    assert "has died" in process.stderr.read()


@pytest.mark.parametrize(
    "arguments, text",
    [
        (["start", "--port=0"], "Pass --head"),
        ([*START, "--address=auto"], "or else --address"),
        (["start", "--address=auto", "--port=1"], "--node-manager-port"),
        (["start", "--address=head"], "malformed"),
        ([*START, "--resources={disk}"], "is not JSON"),
        ([*START, '--resources={"CPU": 1}'], "num_cpus"),
        ([*START, "--labels=zone"], "zone=a,disk=ssd"),
        ([*START, "--num-cpus=-1"], "negative"),
        ([*START, "--node-ip-address=192.0.2.1"], "no address of this host's"),
    ],
)
def test_start_refuses_what_it_cannot_do(arguments, text):
    assert text in localray(*arguments, status=2)


def test_status_without_a_cluster_says_how_to_start_one():
    assert "localray start --head" in localray("status", status=1)


def test_the_report_shows_nodes_usage_and_why_work_waits(gate):
    with Cluster(initialize_head=True, connect=True) as cluster, Admin(cluster.address) as admin:
        cluster.remove_node(gone := cluster.add_node())
        hold = ray.remote(gate.pass_through)
        hold.remote()
        gate.wait_for_arrivals()
        hold.options(name="queued").remote()
        hold.options(name="huge", num_cpus=9).remote()
        ray.util.placement_group([{"disk": 1}], name="group")

        wait_until(lambda: status_report(admin).count(" needs ") == 3, "all three are pending")
        report = status_report(admin)

    assert f"{gone.node_manager_port}: dead, because it was removed" in report
    assert "(head): alive" in report
    assert "CPU: 1 of 1" in report
    assert "queued needs {CPU: 1}, but running tasks hold" in report
    assert "huge needs {CPU: 9}, but no node can hold it" in report
    assert "needs [{disk: 1}]" in report
