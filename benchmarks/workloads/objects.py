"""What it costs to store an object."""

import numpy as np
from numpy.typing import NDArray

from benchmarks.workload import Meter, Ray, Reference, check, workload


@workload("Small `put` and `get`", "pairs/s", at_least={"ray": 30}, skip={"pool"})
def small_put_get(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(100)
    while meter.wants_more():
        with meter.lap(count):
            results = [ray.get(ray.put(i)) for i in range(count)]
        check(results, list(range(count)))
    return meter.rate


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
    at_least={"reference": 0.8},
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
