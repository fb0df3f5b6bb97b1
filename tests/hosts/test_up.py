"""`up` and `down` from a laptop, through real ssh servers."""

import json
import re
import shlex
import sys

import psutil
import pytest

from localray.transport import tokens
from tests.hosts.sshd import Ssh
from tests.support import wait_until

PROGRAM = """
import socket
import numpy as np
import ray

@ray.remote(num_cpus=1)
class Resident:
    def answer(self, array):
        import ray.util
        print("served by", socket.gethostname())
        return socket.gethostname(), -array

ray.init()
array = np.arange(500_000)
residents = [Resident.remote() for _ in range(2)]
answers = ray.get([resident.answer.remote(ray.put(array)) for resident in residents])
assert all(np.array_equal(negative, -array) for _, negative in answers)
print(sorted(name for name, _ in answers))
"""


@pytest.fixture
def ssh(lab, tmp_path):
    return Ssh(tmp_path)


@pytest.fixture
def laptop(lab, ssh):
    host = lab.host("laptop")
    host.variables["HOME"] = str(host.temp)
    return host


def servers(lab, ssh, *names):
    hosts = [lab.host(name) for name in names]
    for host in hosts:
        ssh.serve(host)
    return hosts


def listens(host, port):
    return f":{port} " in host.shell("ss -ltn")


def test_a_laptop_starts_a_cluster_uses_it_through_one_tunnel_and_ends_it(lab, ssh, laptop):
    one, two = servers(lab, ssh, "one", "two")

    output = laptop.localray("up", "one", "two", "--ssh", ssh.command, "--num-cpus=1")

    assert f"Started a cluster at {one.ip}:6379" in output
    token = tokens.load().decode()
    assert token not in output + next(laptop.temp.glob(".localray/clusters/*")).read_text()
    for process in (*one.processes(), *two.processes()):
        assert token not in str([process.cmdline(), process.environ()])
    assert not list(one.temp.glob(".localray"))

    laptop.shun(two)
    (laptop.temp / "program.py").write_text(PROGRAM)
    tunnel, address = re.search(r"(?m)^  (ssh .*) &\n  RAY_ADDRESS=(\S+)", output).groups()
    with laptop.popen(*shlex.split(tunnel)) as client:
        try:
            wait_until(lambda: listens(laptop, 6379), "the tunnel is open")
            printed = laptop.localray(
                "run", sys.executable, "program.py", env={"RAY_ADDRESS": address}
            )
        finally:
            client.kill()
    assert "['one', 'two']" in printed and "served by two" in printed

    assert "Stopped the cluster" in laptop.localray("down")
    assert not list(one.temp.glob("localray-*"))
    wait_until(lambda: one.is_clean() and two.is_clean(), "nothing is left")
    assert "No cluster" in laptop.localray("down")


def test_every_unfit_host_is_named_before_anything_starts(lab, ssh, laptop):
    (good,) = servers(lab, ssh, "good")
    old, closed = lab.host("old"), lab.host("closed")
    (old.temp / "localray/core").mkdir(parents=True)
    (old.temp / "localray/__init__.py").touch()
    (old.temp / "localray/core/version.py").write_text("__version__ = '0.0.1'")
    ssh.serve(old, PYTHONPATH=old.temp)
    ssh.name(closed)
    up = ("up", "--ssh", ssh.command, f"--temp-dir={good.temp}/logs")

    error = laptop.localray(*up, "good", "old", "closed", status=1)

    assert re.search(r"old: .* with localray 0\.0\.1, but .* is needed\. Install .*--python", error)
    assert re.search(r"closed: ssh exited with status 255\.\n.*Connection refused", error)
    assert "good:" not in error and not (good.temp / "logs").exists()
    assert "no Python at venv/py" in laptop.localray(*up, "good", "--python=~/venv/py", status=1)


def test_a_failure_midway_leaves_nothing(lab, ssh, laptop):
    hosts = servers(lab, ssh, "one", "two")
    ssh.serve(lab.host("three"), CUDA_VISIBLE_DEVICES="")

    error = laptop.localray(
        "up", "one", "two", "three", "--ssh", ssh.command, "--num-gpus=1", status=1
    )

    assert "three: num_gpus is 1" in error
    wait_until(lambda: all(host.is_clean() for host in hosts), "nothing is left")
    assert "No cluster" in laptop.localray("down")


def test_killing_up_midway_leaves_nothing(lab, ssh, laptop):
    one, two = servers(lab, ssh, "one", "two")
    two.shun(one)  # So that it goes on trying to join.

    with laptop.popen(
        sys.executable, "-m", "localray", "up", "one", "two", "--ssh", ssh.command
    ) as up:
        wait_until(lambda: "SYN-SENT" in two.shell("ss -tn"), "the head is up")
        clients = psutil.Process(up.pid).children(recursive=True)
        up.kill()

    wait_until(one.is_clean, "the head has ended")
    for client in clients:
        if client.is_running():
            client.kill()


def test_down_spares_a_later_cluster_at_the_same_address(lab, ssh, laptop):
    (one,) = servers(lab, ssh, "one")
    laptop.localray("up", "one", "--ssh", ssh.command, "--interface=eth0")
    one.localray("stop")
    one.start()

    assert "Name one of" in laptop.localray("down", "two", status=1)
    assert "had ended already" in laptop.localray("down", "one")

    assert json.loads(one.localray("list", "nodes", "--format=json"))[0]["state"] == "ALIVE"
