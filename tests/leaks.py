"""Finds what a test has left behind. Each test runs with a temp directory of its own."""

import gc
import os
import threading
from pathlib import Path

import psutil

MARK = "LOCALRAY_TEST_RUN"  # Inherited by every process that a test starts.


def marked_processes(mark):
    """This runs after every test, so it searches the bytes instead of letting psutil parse them."""
    found, entry = [], os.fsencode(f"\0{MARK}={mark}\0")
    for pid in sorted(set(psutil.pids()) - {os.getpid()}):
        try:
            with open(f"/proc/{pid}/environ", "rb", buffering=0) as environment:
                if entry in b"\0" + environment.read():
                    found.append(psutil.Process(pid))
        except (OSError, psutil.Error):
            continue
    return found


def descriptors():
    """What this process has open, by what it is."""
    found = set()
    for name in os.listdir("/proc/self/fd"):
        try:
            found.add((name, os.readlink(f"/proc/self/fd/{name}")))
        except FileNotFoundError:
            continue  # The listing's own.
    return found


class LeakCheck:
    def __init__(self, mark, temp):
        self.mark = mark
        self.temp = Path(temp)
        self._descriptors = descriptors()

    def leftovers(self):
        found = self._find()
        if found:
            gc.collect()  # An array in a cycle keeps the arena mapped.
            found = self._find()
        return found

    def _find(self):
        return [
            *(f"process {process}" for process in marked_processes(self.mark)),
            *(f"file {path}" for path in self.temp.glob("localray-*")),
            *(f"descriptor {target}" for _, target in descriptors() - self._descriptors),
            *(f"thread {t.name}" for t in threading.enumerate() if t.name.startswith("localray")),
        ]
