"""The actors of random programs. All kinds have the same methods, so any handle suits any call."""

import asyncio
from collections import Counter
from contextlib import closing, contextmanager

import localray as ray
from tests.simulation.checks import Planned, watched
from tests.simulation.programs import DEEPEST, Program, stream


class Keeper:
    """Each call leaves refs with it, and takes away those that the last call left."""

    keeps_order = True

    @watched
    def __init__(self, limits, claims, *inputs):
        self._program = Program(DEEPEST, claims)
        self._program.checks.on_constructed(self._program.process)
        self._limits = limits
        self._running = Counter()
        self._latest = {}

    @watched
    def swap(self, call, claims, tags, *inputs):
        with self._serving(call, tags, inputs) as program:
            if program.chance(0.2):
                program.nap()
            return self._trade(call.tag, claims)

    def items(self, tag, claims, count):
        yield from stream(tag, claims, count)

    @contextmanager
    def _serving(self, call, tags, inputs):
        program, lane = self._program, (call.caller, call.group)
        if self.keeps_order or call.is_in_order:
            program.checks.on_call(call.tag, self._latest.get(lane, 0))
            self._latest[lane] = max(call.tag, self._latest.get(lane, 0))
        else:
            program.checks.on_run(call.tag)
        program.checks.check_only_life(program.process)
        self._running[call.group] += 1
        try:
            assert self._running[call.group] <= self._limits[call.group], "a group is over-booked"
            program.flake(call.tag)
            yield program
            for box, expected in zip((call.argument, *inputs), (call.tag, *tags), strict=True):
                program.verify(box, expected)
        finally:
            self._running[call.group] -= 1

    def _trade(self, tag, claims):
        program = self._program
        box = program.box(tag)._replace(claims=program.claims)
        program.claims = []
        program.take(claims, ())
        return box


class ThreadedKeeper(Keeper):
    """Its threads share one client, with its slabs, pins and holds."""

    keeps_order = False

    @watched
    def swap(self, call, claims, tags, *inputs):
        call = call._replace(is_in_order=call.is_in_order and self._limits[call.group] == 1)
        with self._serving(call, tags, inputs), closing(Program(DEEPEST, claims)) as own:
            moves = [own.nap, own.get, own.get_many, own.put_many, own.wait, own.await_some]
            for move in own.random.sample(moves, 2):
                own.attempt(move)
            if own.chance(0.1):
                raise Planned(claims)
            return self._trade(call.tag, claims)


class AsyncKeeper(Keeper):
    """It never waits itself, so whatever blocks its loop is localray's doing."""

    keeps_order = False

    @watched
    async def swap(self, call, claims, tags, *inputs):
        with self._serving(call, tags, inputs), closing(Program(DEEPEST, claims)) as own:
            if own.chance(0.5):
                await asyncio.sleep(own.random.choice([0, 0.001, 0.03, 0.6]))
            if own.chance(0.5):
                await own.awaiting()
            if own.chance(0.1):
                raise Planned(claims)
            return self._trade(call.tag, claims)

    async def items(self, tag, claims, count):
        for item in stream(tag, claims, count, may_sleep=False):
            yield item
            if self._program.chance(0.5):
                await asyncio.sleep(0.003)


# Each class, and how many calls each of its concurrency groups may run at once.
PLAIN = [(ray.remote(Keeper), {"": 1})]
CONCURRENT = [
    (
        ray.remote(max_concurrency=limits[""], concurrency_groups={"side": limits["side"]})(cls),
        limits,
    )
    for cls in (ThreadedKeeper, AsyncKeeper)
    for limits in ({"": 3, "side": 1}, {"": 1, "side": 2})
]
# It is not threaded, so each of its groups keeps the order of calls that wait for arguments too.
CONCURRENT.append((ray.remote(concurrency_groups={"side": 1})(Keeper), {"": 1, "side": 1}))
