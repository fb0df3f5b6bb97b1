"""Loads an HTTP server from outside with wrk, which checks every answer."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

PATIENCE = 60  # Seconds for one answer.

_SCRIPT = Path(__file__).with_suffix(".lua")


@dataclass(frozen=True)
class Target:
    url: str
    body: str
    expected: str


@dataclass(frozen=True)
class Load:
    requests: int
    seconds: float
    median_ms: float
    p99_ms: float
    failed: int = 0


def run_for(seconds: float, target: Target, connections: int) -> Load:
    """Each connection sends its next request as soon as it has an answer."""
    with _Wrk.started(target, connections) as wrk:
        time.sleep(seconds)
        load, _ = wrk.stop()
    return load


def count_failures(
    action: Callable[[], object], target: Target, connections: int, longest_pause_ms: int = 0
) -> int:
    """The requests that were refused, broken, wrong or never answered while `action` ran."""
    with TemporaryDirectory() as directory:
        ending = Path(directory, "end")
        with _Wrk.started(target, connections, connections, longest_pause_ms, ending) as wrk:
            action()
            ending.touch()
            wrk.wait_for(b"drained")
            load, parked = wrk.stop()
    return load.failed + connections - parked


class _Wrk:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self._output = b""

    @classmethod
    @contextmanager
    def started(cls, target: Target, connections: int, *arguments: object) -> Iterator[_Wrk]:
        """Returns at the first answer."""
        options = ["-t1", f"-c{connections}", "-d1h", f"--timeout={PATIENCE}s", f"-s{_SCRIPT}"]
        words = [*options, target.url, "--", target.body, target.expected, *map(str, arguments)]
        # SIGINT ends wrk's run, but would kill it before it has set its handler.
        command = ["sh", "-c", "trap '' INT; exec wrk \"$@\"", "sh", *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                if not (wrk := cls(process)).wait_for(b"answered"):
                    raise AssertionError(f"wrk got no answer from {target.url}")
                yield wrk
            finally:
                process.kill()

    def wait_for(self, word: bytes) -> bool:
        pipe, deadline = self._process.stdout, time.monotonic() + PATIENCE
        assert pipe
        while word not in self._output:
            is_readable = select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]
            if not (is_readable and (more := os.read(pipe.fileno(), 4096))):
                return False
            self._output += more
        return True

    def stop(self) -> tuple[Load, int]:
        """The load, and how many connections were parked."""
        while self._process.poll() is None:
            self._process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
        output = self._output + self._process.communicate()[0]
        figures = output.partition(b"figures:")[2].split()
        requests, microseconds, median, p99, failed, parked = map(int, figures)
        return Load(requests, microseconds / 1e6, median / 1e3, p99 / 1e3, failed), parked
