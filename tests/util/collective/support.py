"""Actors that run whatever they are given, and a drill of every operation with known answers."""

import functools
import importlib.util

import numpy as np
import pytest

import localray as ray
from localray.util import collective
from localray.util.collective.types import ReduceOp
from tests.support import PATIENCE

needs_torch = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="could not import 'torch'"
)

FUNCTIONS = {
    ReduceOp.SUM: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
}


@ray.remote(num_cpus=0)
class Rank:
    def run(self, function, *args, **kwargs):
        return function(*args, **kwargs)


def start(ranks, function, *args):
    return [actor.run.remote(function, rank, *args) for rank, actor in enumerate(ranks)]


def on_each(ranks, function, *args):
    """What `function(rank, *args)` returns on each rank."""
    return ray.get(start(ranks, function, *args), timeout=2 * PATIENCE)


def join(ranks, name="default", **options):
    size = len(ranks)
    on_each(
        ranks, lambda rank: collective.init_collective_group(size, rank, "gloo", name, **options)
    )
    return ranks


def group_of(size):
    return join([Rank.remote() for _ in range(size)])


def error_of(ref):
    with pytest.raises(RuntimeError) as raised:
        ray.get(ref, timeout=PATIENCE)
    return str(raised.value.cause)


def drill(rank, count, dtype="float32", wrap=np.copy, ops=(ReduceOp.SUM,)):
    """`wrap` makes the kind of array under test from a numpy one. Returns the checks made."""
    size, checks = collective.get_collective_group_size(), 0
    last = size - 1

    @functools.cache
    def values(owner, part=0):
        return np.random.default_rng([owner, part]).integers(0, 4, count).astype(dtype)

    def check(actual, expected):
        nonlocal checks
        checks += 1
        assert actual.shape == expected.shape and (actual == wrap(expected)).all()

    for op in ops:
        combined = functools.reduce(FUNCTIONS[op], [values(owner) for owner in range(size)])
        collective.allreduce(mine := wrap(values(rank)), op=op)
        check(mine, combined)
        collective.reduce(mine := wrap(values(rank)), last, op=op)
        check(mine, combined if rank == last else values(rank))
        parts = [wrap(values(rank, part)) for part in range(size)]
        collective.reducescatter(mine, parts, op=op)
        check(mine, functools.reduce(FUNCTIONS[op], [values(n, rank) for n in range(size)]))
        check(parts[last], values(rank, last))

    collective.broadcast(mine := wrap(values(rank)), last)
    check(mine, values(last))
    collective.barrier()
    parts = [wrap(values(rank)) for _ in range(size)]
    collective.allgather(parts, wrap(values(rank)))
    for owner, part in enumerate(parts):
        check(part, values(owner))
    if rank == 0:
        for other in range(1, size):
            collective.send(wrap(values(0, other)), other)
    else:
        collective.recv(mine, 0)
        check(mine, values(0, rank))
    return checks
