"""A caller that a test can stop, and a task that leaves a trace of each run."""

import os

import localray as ray


def note(log, number):
    with open(log, "a") as file:
        file.write(f"{number}\n")


@ray.remote
class Caller:
    def pid(self):
        return os.getpid()

    def submit(self, submit):
        self.refs = submit()

    def results(self):
        return ray.get(self.refs)
