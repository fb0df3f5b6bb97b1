"""Actors whose end can be seen from outside."""

import atexit
import os

import localray as ray


class Witness:
    """Writes to a file which of its exit hooks ran, and in which process."""

    def __init__(self, path):
        self.path = path
        atexit.register(self.note, path, "atexit")  # Holds no reference to self.

    @staticmethod
    def note(path, event):
        with open(path, "a") as file:
            file.write(f"{event} {os.getpid()}\n")

    def work(self, gate):
        gate.pass_through()
        self.note(self.path, "work")

    def pid(self):
        return os.getpid()

    def leave(self):
        ray.actor.exit_actor()
        self.note(self.path, "ran on")

    def __ray_shutdown__(self):
        self.note(self.path, "shutdown")

    def __del__(self):
        self.note(self.path, "del")


class AsyncWitness(Witness):
    async def leave(self):
        super().leave()
