"""Conditions, gates and child drivers: what lets a test wait without guessing."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

PATIENCE = 30  # Seconds. Only a failing test waits this long.


def wait_until(condition, what, timeout=PATIENCE):
    """Return the first true value of `condition()`, or fail and say what was awaited."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain until {what}"
        time.sleep(0.005)
    return value


def is_running(pid):
    import psutil  # Each worker that passes a gate imports this module, and few of them need this.

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_exit(pid):
    wait_until(lambda: not is_running(pid), f"process {pid} has ended")


class Gate:
    """A meeting point for processes that needs nothing of the runtime under test."""

    def __init__(self, directory):
        self._directory = Path(directory)
        self._directory.mkdir()
        (self._directory / "arrivals").touch()

    def arrive(self):
        """Record this process, and return how many arrivals there have been."""
        with open(self._directory / "arrivals", "a") as arrivals:
            arrivals.write(f"{os.getpid()}\n")
        return len(self.arrivals())

    def arrivals(self):
        """The pid of each arrival so far, oldest first."""
        return [int(pid) for pid in (self._directory / "arrivals").read_text().split()]

    def wait_for_arrivals(self, count=1):
        wait_until(lambda: len(self.arrivals()) >= count, f"{count} have reached the gate")
        return self.arrivals()

    def open(self):
        (self._directory / "open").touch()

    def pass_through(self):
        """Arrive, then stay until the gate is open."""
        self.arrive()
        wait_until((self._directory / "open").exists, "the gate is open", timeout=3 * PATIENCE)


def start_driver(directory, source, *, env=None, **popen_options):
    """Write `source` to a script in `directory` and start it, with its output in pipes."""
    script = Path(directory) / "driver.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, str(script)],
        cwd=directory,
        env={**os.environ, **(env or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **popen_options,
    )


def run_driver(directory, source, *, returncode=0, **options):
    """Run a script to its end, check its exit status, and return (stdout, stderr)."""
    with start_driver(directory, source, **options) as driver:
        try:
            stdout, stderr = driver.communicate(timeout=4 * PATIENCE)
        finally:
            driver.kill()
    assert driver.returncode == returncode, f"{driver.returncode=}\n{stdout}\n{stderr}"
    return stdout, stderr


def own_temp_folder(tmp_path):
    """The flag that a pytest needs if a test starts it.

    Without it, that pytest ends by deleting what earlier runs of the whole suite have left in the
    shared folder, which can take longer than a test waits.
    """
    return f"--basetemp={tmp_path / 'pytest'}"
