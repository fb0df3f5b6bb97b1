"""A cluster with busy drivers, and the checks for errors, hangs and leaks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

import localray as ray
from localray.cluster_utils import Cluster
from localray.core.system import session_members
from localray.driver.access import running
from localray.protocol import messages as m
from tests import leaks
from tests.chaos.hosts import HostCluster
from tests.chaos.workloads import SHORTAGES
from tests.support import is_running

STORE = 8 * 2**20
SILENCE = 4  # Seconds after which a frozen node is given up.
HANG = 60  # Seconds. A program takes a fraction of one.

_NODES = 3
_SETTINGS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_timeout_ms": 1000 * SILENCE - 1000,
    "worker_niceness": 0,  # Or a busy machine would pass for a hang.
}


class Finding(Exception):
    """A wrong answer, a hang or a leak."""


class Driver:
    def __init__(self, address, seed, rest_flag, log, kind):
        self.log, self.kind = log, kind
        self.rounds = 0
        self.is_resting = False
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._reports = open(reader, "rb")  # noqa: SIM115
        arguments = [address, seed, rest_flag, str(writer), kind]
        with log.open("w") as output:
            self.process = psutil.Popen(
                [sys.executable, "-m", "tests.chaos.driver", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writer],
            )
        os.close(writer)

    def news(self):
        if self.process.poll() is not None:
            raise Finding(f"A driver has ended:\n{self.log.read_text()[-4000:]}")
        for line in (self._reports.read() or b"").splitlines():
            report = json.loads(line)
            self.is_resting = report["outcome"] == "resting"
            if not self.is_resting:
                self.rounds += 1
                yield report

    def end(self):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()
        self._reports.close()


class Rig:
    """The head has no CPUs and is never killed, since its drivers would end with it."""

    def __init__(self, directory, rng, has_hosts, has_libraries):
        self.directory, self.rng = directory, rng
        self.disk, self.temp = directory / "disk", directory / "temp"
        self.logs = self.disk if has_hosts else self.temp
        self.cluster = HostCluster(self.temp, _NODES + 1) if has_hosts else Cluster()
        self.nodes, self.drivers = [], []
        self._kinds = Counter(core=2, libraries=int(has_libraries))  # Of the drivers.
        self.tally = Counter()
        self.shortage_ends = {}  # When each kind of shortage was last over.
        self._rest_flag = directory / "rest"
        self._spare_descriptors = None

    def start(self):
        self.head = self._start_node(num_cpus=0, temp_dir=self.logs, _system_config=_SETTINGS)
        self.control = psutil.Process(self.head.pid).parent()
        ray.init(self.cluster.address, logging_level="error")  # Deaths are no news.
        self.replenish()
        self.check_progress()
        self.check_at_rest()

    def stop(self):
        while self.drivers:
            self.drivers.pop().end()
        try:
            self.cluster.shutdown()
        finally:
            for session in self.logs.glob("session_*"):  # Their disk goes when this process does.
                shutil.copytree(session, self.directory / session.name, symlinks=True)

    def replenish(self):
        while len(self.nodes) < _NODES:
            self.add_node()
        for kind in (self._kinds - Counter(driver.kind for driver in self.drivers)).elements():
            seed = str(self.rng.getrandbits(32))
            log = self.directory / f"driver-{seed}.log"
            self.drivers.append(Driver(self.cluster.address, seed, self._rest_flag, log, kind))

    def add_node(self, **options):
        self.nodes.append(self._start_node(num_cpus=2, num_gpus=1, **options))

    def working_drivers(self):
        """Not those that are still starting, which Ctrl-C or a shortage would rightly end."""
        return [driver for driver in self.drivers if driver.rounds]

    def take_node(self):
        return self.nodes.pop(self.rng.randrange(len(self.nodes)))

    def bury(self, node):
        def has_ended():
            return not any(map(is_running, session_members(node.pid)))

        self.wait_until(has_ended, "the node has ended itself")
        self.cluster.remove_node(node, allow_graceful=False)

    def ask(self, request):
        return running().control.ask(request)

    def busy_workers(self):
        """Only processes that belong to one of our nodes, whatever became of a listed pid."""
        sessions, found = {node.pid for node in self.nodes}, []
        for row in self.ask(m.Inspect("workers")):
            if row["is_alive"] and row["pid"] and row["leased_seconds"]:
                with suppress(psutil.Error, ProcessLookupError):
                    process = psutil.Process(row["pid"])
                    if os.getsid(process.pid) in sessions:
                        found.append(process)
        return found

    def wait_until(self, condition, what):
        """`what` may be a function, to say how things stand in the end."""
        deadline = time.monotonic() + HANG
        while True:
            self._hear_drivers()
            if value := condition():
                return value
            if time.monotonic() > deadline:
                raise Finding(what() if callable(what) else f"Waited in vain until {what}.")
            time.sleep(0.01)

    def check_progress(self):
        """Each driver finishes the program that it is in now.

        The libraries' programs take seconds, so they meet several faults and must end by the rest.
        """
        self._hear_drivers()
        before = {driver: driver.rounds for driver in self.drivers if driver.kind == "core"}
        self.wait_until(lambda: all(d.rounds > n for d, n in before.items()), self._describe_hang)
        if not self.cluster.remaining_processes_alive():
            raise Finding("Control or a node has ended by itself.")

    def check_at_rest(self):
        """With the drivers idle but alive, the cluster holds nothing for them."""
        self._rest_flag.touch()
        self.wait_until(lambda: all(d.is_resting for d in self.drivers), self._describe_hang)
        self.wait_until(lambda: not self._leaks(), lambda: "Leaks:\n" + "\n".join(self._leaks()))
        self._rest_flag.unlink()
        self.wait_until(lambda: not any(d.is_resting for d in self.drivers), self._describe_hang)
        self.tally["checks for leaks"] += 1

    def _start_node(self, **options):
        return self.cluster.add_node(
            object_store_memory=STORE, object_spilling_directory=self.disk, **options
        )

    def _hear_drivers(self):
        for driver in self.drivers:
            for report in driver.news():
                outcome = report["outcome"]
                if outcome in SHORTAGES and report["started"] > self.shortage_ends.get(outcome, 0):
                    raise Finding(f"A program ran {outcome}, with no shortage. See {driver.log}.")
                self.tally[f"programs {outcome}"] += 1
                if driver.kind == "libraries":
                    self.tally[f"programs {outcome}: {report['program']}"] += 1
                    slowest = f"seconds for the slowest {report['program']}"
                    self.tally[slowest] = max(self.tally[slowest], round(report["seconds"]))
                self.tally["right answers"] += report["answers"]
                self.tally["errors that the manual allows"] += report["excused"]

    def _leaks(self):
        found = [
            f"{kind}: {row}"
            for kind in ("holders", "pending", "actors")
            for row in self.ask(m.Inspect(kind))
            if row.get("state") != "DEAD"
        ]
        if (free := ray.available_resources()) != ray.cluster_resources():
            found.append(f"only these resources are free: {free}")
        if found:
            return found  # The rest takes longer to ask.
        found += [f"store: {u.store}" for u in self.ask(m.MeasureNodes()) if u.store.objects]
        found += [f"spill file: {path}" for path in self.disk.glob("localray-*/*")]
        return found + self._stray_processes() + self._stray_descriptors()

    def _stray_processes(self):
        sessions = {self.control.pid, self.head.pid, *(node.pid for node in self.nodes)}
        drivers, found = {driver.process.pid for driver in self.drivers}, []
        for process in leaks.marked_processes(os.environ[leaks.MARK]):
            with suppress(ProcessLookupError):
                if process.pid not in drivers and os.getsid(process.pid) not in sessions:
                    found.append(f"process: {process}")
        return found

    def _stray_descriptors(self):
        """Control has two for each worker, and otherwise as many as it had at first."""
        workers = sum(row["is_alive"] for row in self.ask(m.Inspect("workers")))
        spare = self.control.num_fds() - 2 * workers
        self._spare_descriptors = self._spare_descriptors or spare + 4  # Some may be starting.
        return [f"control has {spare} other descriptors"] * (spare > self._spare_descriptors)

    def _describe_hang(self):
        for driver in self.drivers:
            driver.process.send_signal(signal.SIGUSR1)  # It writes its stacks to its log.
        command = [sys.executable, "-m", "localray", "explain", "--address", self.cluster.address]
        explanation = subprocess.run(command, capture_output=True, text=True, timeout=HANG)
        logs = "\n".join(driver.log.read_text()[-2000:] for driver in self.drivers)
        return f"A driver hangs.\n{explanation.stdout}{explanation.stderr}\n{logs}"
