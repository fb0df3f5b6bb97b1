"""Things that hold a value, and the way to get it back."""

import asyncio
import os

import localray as ray

STORE = 2**20


def large(number=1):
    return bytes([number]) * (STORE + 1)


@ray.remote
class Box:
    def __init__(self, content=None):
        self.content = content

    def set(self, content):
        self.content = content

    def get(self):
        return self.content

    def pid(self):
        return os.getpid()

    def run(self, function, *args):
        return function(*args)


@ray.remote
class AsyncBox:
    async def set(self, content):
        await asyncio.sleep(0)
        self.content = content

    async def get(self):
        return self.content


def fail_with(*contents):
    raise ValueError(*contents)


def unwrap(value):
    """Follow refs, lists, boxes and errors down to the value."""
    while not isinstance(value, bytes):
        if isinstance(value, list):
            [value] = value
        elif isinstance(value, ray.ObjectRef):
            try:
                value = ray.get(value)
            except ValueError as error:
                [value] = error.cause.args
        else:
            value = value.get.remote()
    return value


@ray.remote
class Unbuildable:
    def __init__(self, function, *args):
        fail_with(function(*args))

    def get(self):
        return None
