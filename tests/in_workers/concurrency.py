"""A threaded actor and an async one, whose calls a test can hold open."""

import asyncio
import threading

import localray as ray
from tests.support import wait_until


@ray.remote
class Sync:
    def echo(self, value):
        return value

    def hold(self, gate):
        gate.pass_through()
        return threading.get_ident()

    def run_until_cancelled(self, gate):
        gate.arrive()
        wait_until(ray.get_runtime_context().is_canceled, "the call is cancelled")
        gate.arrive()


@ray.remote
class Async:
    def __init__(self):
        self.released = asyncio.Event()

    async def echo(self, value):
        return value

    async def hold(self, gate):
        await asyncio.to_thread(gate.pass_through)
        return threading.get_ident()

    async def wait(self, gate):
        gate.arrive()
        try:
            await self.released.wait()
        except asyncio.CancelledError:
            gate.arrive()
            raise
        return threading.get_ident()

    async def release(self):
        self.released.set()

    async def fetch(self, refs):
        return await asyncio.gather(*refs)
