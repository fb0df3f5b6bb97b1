"""Hosts on one machine: network namespaces on a bridge, with no disk, memory or clock in common.

Without the privilege or the tools for that, hosts are only temp directories, and talk over
loopback TCP. What needs a real link is then skipped.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import SkipTest

import psutil

from tests.hosts.wires import SlowWire
from tests.support import PATIENCE, wait_until

LOCALRAY = [sys.executable, "-m", "localray"]
MARK = "LOCALRAY_TEST_HOST"

_FURNISH = """set -e
cd "$1"; root=$(dirname "$1")
mount -t tmpfs none "$root"; mkdir "$1"; mount --no-canonicalize --bind . "$1"
mount -t tmpfs none /dev/shm; hostname "$2"; ip link set lo up
echo $$; exec cat"""


def _works(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


@cache
def has_namespaces():
    probe = ["unshare", "-nmu", "ip", "link", "add", "name", "x", "type", "veth"]
    return not os.environ.get("LOCALRAY_TEST_LOOPBACK") and shutil.which("tc") and _works(*probe)


def need_namespaces():
    if not has_namespaces():
        raise SkipTest("needs network namespaces")  # Not pytest's: benchmarks use this too.


@cache
def _has_clocks():
    return _works("unshare", "--time", "--fork", "true")


def _hold(*command):
    """A process whose only job is to keep namespaces alive, until its stdin closes."""
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _release(holder):
    holder.communicate(timeout=PATIENCE)


def _namespace(pid):
    """That of its host name, which no test's own thread ever enters."""
    try:
        return os.readlink(f"/proc/{pid}/ns/uts")
    except OSError:
        return None


class Host:
    def __init__(self, lab, name, latency):
        self.name = name
        self.temp = lab.root / name
        self.temp.mkdir()
        self.ip, self.prefix = "127.0.0.1", []
        self.variables = {"RAY_TMPDIR": str(self.temp), MARK: str(self.temp)}
        self._lab = lab
        self._holder = self._wire = None
        if has_namespaces():
            self._build(len(lab.hosts) + 1, latency)
        elif latency:
            need_namespaces()

    def _build(self, number, latency):
        clock = ["--time", f"--monotonic={number * 1000}", "--fork"] if _has_clocks() else []
        shell = ["sh", "-c", _FURNISH, "sh", self.temp, self.name]
        self._holder = _hold("unshare", "-nmu", *clock, *shell)
        self.pid = self._holder.stdout.readline().strip()
        self.prefix = ["nsenter", "-t", self.pid, "-n", "-m", "-u", *(["-T"] if clock else [])]
        self.ip = f"10.77.0.{number}"
        switch = self._lab.switch
        if latency:
            self._wire = SlowWire(latency, (self._lab.pid, self.name), (self.pid, "eth0"))
        else:
            switch(f"ip link add name {self.name} type veth peer name eth0 netns {self.pid}")
        switch(f"ip link set {self.name} master lan up")
        self.shell(f"ip addr add {self.ip}/24 dev eth0; ip link set eth0 up")

    # Running things

    def popen(self, *command, env=None, cwd=None, **options):
        where = ["env", "-C", str(cwd or self.temp)]
        variables = os.environ | self.variables | (env or {})
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        return subprocess.Popen(
            [*self.prefix, *where, *command], env=variables, text=True, **streams
        )

    def run(self, *command, status=0, input="", **options):
        """Returns stdout, or stderr if it is meant to fail."""
        with self.popen(*command, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout=4 * PATIENCE)
            finally:
                process.kill()
        assert process.returncode == status, stdout + stderr
        return stderr if status else stdout

    def shell(self, text):
        return self.run("sh", "-ec", text)

    def localray(self, *arguments, **options):
        return self.run(*LOCALRAY, *arguments, **options)

    def start_command(self, *options):
        """A node of one CPU, which has a resource named after its host."""
        place = f"--address={self._lab.address}" if self._lab.address else "--head"
        only_loopback = [] if self.prefix else ["--node-ip-address=127.0.0.1"]
        shape = ["--num-cpus=1", f'--resources={{"{self.name}": 100}}']
        port = [] if self._lab.address or self.prefix else ["--port=0"]
        return [*LOCALRAY, "start", place, *port, *only_loopback, *shape, *options]

    def start(self, *options, **popen_options):
        output = self.run(*self.start_command(*options), **popen_options)
        self._lab.address = self._lab.address or output.splitlines()[0].split()[-1]
        return output

    def enter(self):
        """Move the test's own thread here, and those that it starts from now on."""
        self._lab.setenv("RAY_TMPDIR", str(self.temp))
        if self.prefix:
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                _enter(namespace)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            try:
                if process.environ().get(MARK) == str(self.temp):
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def _inhabitants(self):
        """Also those that have dropped or overwritten their environment, as servers do."""
        if not self.prefix:
            return self.processes()
        own, holders = _namespace(self.pid), (self._holder.pid, int(self.pid))
        others = (process for process in psutil.process_iter() if process.pid not in holders)
        return [process for process in others if own and _namespace(process.pid) == own]

    def is_clean(self):
        return not (self.processes() or list(self.temp.glob("localray-*")))

    # Faults

    def cut(self):
        """Pull the cable: the host sees its link go down."""
        self._lab.switch(f"ip link set {self.name} down")

    def silence(self):
        """Drop every packet to and from it, with no sign to either end."""
        self._lab.switch(f"ip link set {self.name} nomaster")

    def restore(self):
        self._lab.switch(f"ip link set {self.name} master lan up")

    def throttle(self, rate):
        """Limit what it sends, so that a transfer lasts."""
        need_namespaces()
        self.shell(f"tc qdisc add dev eth0 root tbf rate {rate} burst 256k latency 50ms")

    def shun(self, other):
        """Lose the packets between two hosts, which both still reach all others."""
        need_namespaces()
        self.shell(f"ip neigh replace {other.ip} lladdr 02:00:00:00:00:99 dev eth0 nud permanent")

    def sent_bytes(self):
        need_namespaces()
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if "eth0:" in line)

    def kill(self):
        """Lose power: nothing gets to say goodbye, where there is a link to cut first."""
        if self.prefix:
            self.silence()

        def signal_all(method):
            for process in (found := self._inhabitants()):
                with suppress(psutil.Error):
                    getattr(process, method)()
            return found

        signal_all("suspend")
        wait_until(lambda: not signal_all("kill"), f"{self.name} is off")

    def close(self):
        self.kill()
        if self._wire:
            self._wire.close()
        if self._holder:
            _release(self._holder)


class Lab:
    """The first host to `start` is the head."""

    def __init__(self, root, monkeypatch=None):
        self.root = root
        self.setenv = monkeypatch.setenv if monkeypatch else os.environ.__setitem__
        self.address = None
        self.hosts = []
        self._switch = None
        root.mkdir()
        if has_namespaces():
            self._home = open("/proc/thread-self/ns/net")  # noqa: SIM115
            bridge = "ip link add name lan up type bridge; echo $$; exec cat"
            self._switch = _hold("unshare", "-n", "sh", "-ec", bridge)
            self.pid = self._switch.stdout.readline().strip()

    def host(self, name, *, latency=0):
        self.hosts.append(Host(self, name, latency))
        return self.hosts[-1]

    def cluster(self, *names):
        """Start a node on each of these new hosts, and move the test to the first."""
        hosts = [self.host(name) for name in names]
        for host in hosts:
            host.start()
        hosts[0].enter()
        return hosts

    def switch(self, text):
        need_namespaces()
        subprocess.run(["nsenter", "-t", self.pid, "-n", "sh", "-ec", text], check=True)

    def close(self):
        for host in self.hosts:
            host.close()
        if self._switch:
            with self._home:
                _enter(self._home)
            _release(self._switch)


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
