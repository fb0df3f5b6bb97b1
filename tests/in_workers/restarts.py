"""Actors that crash or raise on request, and whose state shows a restart."""

import os

import localray as ray


class Journal:
    def __init__(self, *entries):
        self.entries = list(entries)

    def add(self, entry):
        self.entries.append(entry)
        return self.entries

    def pid(self):
        return os.getpid()

    def hold(self, gate):
        gate.pass_through()
        return os.getpid()

    def crash(self, attempts, times):
        if (attempt := attempts.arrive()) <= times:
            os._exit(1)
        return attempt

    def raise_in_turn(self, attempts, *errors):
        if (attempt := attempts.arrive()) <= len(errors):
            raise errors[attempt - 1]
        return attempt

    def was_restarted(self):
        return ray.get_runtime_context().was_current_actor_reconstructed


class AsyncJournal(Journal):
    async def crash(self, attempts, times):
        return super().crash(attempts, times)
