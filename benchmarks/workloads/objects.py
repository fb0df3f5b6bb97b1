"""What it costs to store an object, and to pass it on."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from benchmarks.workload import Meter, Ray, Reference, check, workload


@workload("Small `put` and `get`", "pairs/s", skip={"pool"})
def small_put_get(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(100)
    return meter.repeat(
        lambda: [ray.get(ray.put(i)) for i in range(count)], count, list(range(count))
    )


def large_array(meter: Meter) -> NDArray[np.int64]:
    return np.arange(meter.scaled(256_000_000 // 8), dtype=np.int64)


def warm_copy(meter: Meter) -> float:
    array = large_array(meter)
    destination = array.copy()
    while meter.wants_more():
        with meter.lap(array.nbytes / 1e9):
            np.copyto(destination, array)
    return meter.rate


@workload(
    "Repeated `put` of a 256 MB array",
    "GB/s",
    reference=Reference("numpy copy", warm_copy),
    skip={"pool"},
)
def large_put(ray: Ray, meter: Meter) -> float:
    array = large_array(meter)
    for _ in range(5):  # Warms the store's memory, as the reference does its destination.
        ray.put(array)
    while meter.wants_more():
        array[-1] += 1  # So that an earlier copy cannot pass for this one.
        with meter.lap(array.nbytes / 1e9):
            ref = None  # Lets the store use the same memory again, as the reference does.
            ref = ray.put(array)
    check(np.array_equal(ray.get(ref), array), True)
    return meter.rate


@workload("Tree reduction of 64 arrays of 1 MB", "tasks/s", skip={"pool"})
def tree_reduction(ray: Ray, meter: Meter) -> float:
    length, leaves = 1_000_000 // 8, meter.scaled(64)
    make = ray.remote(lambda number: np.full(length, number))
    add = ray.remote(lambda left, right: left + right)
    while meter.wants_more():
        with meter.lap(2 * leaves - 1):
            parts = deque(make.remote(number) for number in range(leaves))
            while len(parts) > 1:
                parts.append(add.remote(parts.popleft(), parts.popleft()))
            total = ray.get(parts.pop())
        check(np.array_equal(total, np.full(length, sum(range(leaves)))), True)
    return meter.rate
