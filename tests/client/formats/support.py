"""What the tests of every format ask about a stored value."""

from pathlib import Path

import pytest

import localray as ray

# Elements of a value that travels inline, is copied out of the store, and is mapped.
INLINE, COPIED, MAPPED = 40, 40_000, 400_000
every_size = pytest.mark.parametrize("size", [INLINE, COPIED, MAPPED])


@ray.remote
def echo(value):
    return value


def round_trips(value):
    """The value after a `put`, after a task has passed it on, and after a second `put`."""
    stored = ray.put(value)
    return ray.get([stored, echo.remote(value), ray.put(ray.get(stored))])


def stored_size(value):
    ref = ray.put(value)
    return ray.experimental.get_object_locations([ref])[ref]["object_size"]


def is_in_the_store(address):
    """Whether the address lies in a mapping of shared memory or of a file, and not in a copy."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return inode != "0"
    raise AssertionError(f"{address:#x} is not mapped")
