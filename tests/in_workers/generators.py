"""Generators, and each kind of actor to run them in."""

import asyncio
import itertools
import os
import signal

from tests.in_workers.holders import large


class Plain:
    def run(self, generator, *args):
        yield from generator(*args)

    def call(self, function, *args):
        return function(*args)


class PlainOnLoop(Plain):
    async def make_it_async(self):
        pass


class Async(Plain):
    async def run(self, generator, *args):
        items = generator(*args)
        try:
            for item in items:
                yield item
        finally:
            getattr(items, "close", int)()


def bounded(function, size=1, **options):
    return function.options(_generator_backpressure_num_objects=size, **options)


def then_fail(count):
    yield from range(count)
    raise KeyError("the end")


def counted(gate, count=None, ended=None):
    try:
        for number in itertools.islice(itertools.count(), count):
            gate.arrive()
            yield number
    finally:
        if ended:
            ended.arrive()


def held_after(gate, *items):
    yield from items
    gate.pass_through()
    yield "last"


def flaky(gate, fault):
    attempt = gate.arrive()
    for number in range(4):
        if number == attempt < 3:
            fault()
        yield number, attempt


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def larges(count, gate=None):
    yield from map(large, range(count))
    if gate:
        gate.pass_through()
        yield from map(large, range(count))


def is_idle():
    try:
        return len(asyncio.all_tasks()) == 1
    except RuntimeError:
        return True  # A plain actor runs one call at a time.
