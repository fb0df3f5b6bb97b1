"""One life of an engine, from the start of its driver to the end of its last process."""

import json
import os
import select
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import sandbox
from benchmarks.engines import ROOT, Engine
from benchmarks.processes import Processes
from benchmarks.workload import Meter, Ray, Workload

PATIENCE = 300  # Seconds for one reply at scale 1, after which the engine is taken to hang.


class EngineError(Exception):
    """An engine crashed, hung or gave a wrong result."""


@dataclass(frozen=True)
class Started:
    """The driver's first reply."""

    init_seconds: float
    version: str


class Session:
    """An engine that is started on first use, and of which nothing is left after `close`."""

    def __init__(self, engine: Engine, cpus: int | None, scale: float) -> None:
        self.engine = engine
        self.scale = scale
        self.started: Started | None = None
        self._cpus = cpus
        self._processes = Processes()
        self._cleanup = ExitStack()
        # Short, because Ray puts its sockets in here and their paths are limited to 107 bytes.
        home = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="b", dir="/tmp")))
        self._environment = sandbox.environment(home) | self._processes.environment
        self._log = home / "output"

    def measure(self, workload: Workload) -> float:
        if workload.probe:
            return workload.measure(self)
        self.idle_processes()
        row = {"module": workload.measure.__module__, "name": workload.measure.__name__}
        self._send({**row, "scale": self.scale, "arguments": workload.arguments})
        return float(self._receive())

    def run_alone(self, program: Callable[[Ray, Meter], float]) -> float:
        """Run a `program` that starts the engine itself. Its row's probe must wrap it."""
        source = (
            f"import {self.engine.api} as ray, {self.engine.api}.cluster_utils\n"
            "from benchmarks.workload import Meter\n"
            f"from {program.__module__} import {program.__name__} as row\n"
            f"print('figure:', row.measure.__wrapped__(ray, Meter({self.scale})))"
        )
        return float(self.run_python(source).partition("figure:")[2].split()[0])

    def run_python(self, source: str) -> str:
        """Run `source` in a fresh interpreter of this engine, and return what it prints."""
        with self._python("-c", source, stdout=subprocess.PIPE) as python:
            output, _ = python.communicate()
        if python.returncode:
            raise self._error(f"exited with status {python.returncode}")
        return output.decode()

    def start(self) -> Started:
        """Have the engine started and its first result computed, unless that is done."""
        if self.started is None:
            options = {**self.engine.init_options, "num_cpus": self._cpus}
            self._replies, reply_fd = os.pipe()
            self._cleanup.callback(os.close, self._replies)
            arguments = ("benchmarks.driver", self.engine.api, json.dumps(options), str(reply_fd))
            self._driver = self._cleanup.enter_context(
                self._python("-m", *arguments, stdin=subprocess.PIPE, pass_fds=[reply_fd])
            )
            self._cleanup.callback(self._processes.kill)
            os.close(reply_fd)
            self.started = Started(**self._receive())
        return self.started

    def idle_processes(self) -> Processes:
        self.start()
        self._processes.wait_until_quiet(timeout=5 * self.scale)
        return self._processes

    def close(self) -> None:
        with self._cleanup:
            if self.started:
                self._processes.find()  # While the driver is still there to lead to them.
                with suppress(subprocess.TimeoutExpired):
                    self._driver.communicate(timeout=15)  # The end of its input stops it.

    def _python(self, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
        command = [*sandbox.network_namespace(), self.engine.python, *arguments]
        with self._log.open("ab") as log:
            options = {"stdout": log, "stderr": log, "bufsize": 0, **options}
            return subprocess.Popen(command, cwd=ROOT, env=self._environment, **options)

    def _send(self, request: object) -> None:
        assert self._driver.stdin
        with suppress(BrokenPipeError):  # _receive reports the driver's death.
            self._driver.stdin.write(json.dumps(request).encode() + b"\n")

    def _receive(self) -> Any:
        patience = PATIENCE * max(1, self.scale)
        deadline = time.monotonic() + patience
        # Forked workers hold the pipe open, so its end cannot be relied on to tell of a crash.
        while self._driver.poll() is None:
            if time.monotonic() > deadline:
                raise self._error(f"gave no answer in {patience:.0f} s")
            readable, _, _ = select.select([self._replies], [], [], 0.5)
            if readable and (reply := os.read(self._replies, select.PIPE_BUF)):
                return json.loads(reply)
        raise self._error(f"exited with status {self._driver.returncode}")

    def _error(self, what: str) -> EngineError:
        output = self._log.read_text(errors="replace")[-4000:]
        return EngineError(f"{self.engine.label} {what}. Its last output:\n{output}")
