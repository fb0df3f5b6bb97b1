"""An actor whose state shows the order of its calls."""

import os

import localray as ray


@ray.remote
class Log:
    def __init__(self, *entries):
        self.entries = list(entries)

    def add(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    def read(self):
        return self.entries

    def hold(self, gate):
        gate.pass_through()

    def fail(self):
        raise KeyError("no such entry")

    def pid(self):
        return os.getpid()
