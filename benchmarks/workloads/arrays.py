"""What it costs to return, store and pass on arrays that are too large to travel in a message."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from benchmarks.workload import Meter, Ray, workload

# A reader adds up each array within the timing, because `get` alone may only map its pages.
array_workload = partial(workload, skip={"pool", "dask"})


@array_workload("500 tasks that each return 200 kB, all read", "tasks/s")
def array_burst(ray: Ray, meter: Meter) -> float:
    length, count = 200_000 // 8, meter.scaled(500)
    make = ray.remote(lambda number: np.full(length, number))

    def burst() -> list[int]:
        return [array.sum() for array in ray.get([make.remote(i) for i in range(count)])]

    return meter.repeat(burst, count, [i * length for i in range(count)])


@array_workload("`put` and `get` of 200 kB", "pairs/s")
def array_put_get(ray: Ray, meter: Meter) -> float:
    length, count = 200_000 // 8, meter.scaled(100)
    arrays = [np.full(length, i) for i in range(count)]
    return meter.repeat(
        lambda: [ray.get(ray.put(array)).sum() for array in arrays],
        count,
        [i * length for i in range(count)],
    )


@array_workload("A chain of 200 tasks that passes on 1 MB", "tasks/s")
def array_chain(ray: Ray, meter: Meter) -> float:
    length, steps = 1_000_000 // 8, meter.scaled(200)
    increment = ray.remote(lambda array: array + 1)

    def chain() -> int:
        link = ray.put(np.zeros(length, dtype=np.int64))
        for _ in range(steps):
            link = increment.remote(link)
        return ray.get(link).sum()

    return meter.repeat(chain, steps, steps * length)


@array_workload("An all-to-all shuffle of 32 by 32 pieces of 128 kB", "pieces/s")
def array_shuffle(ray: Ray, meter: Meter) -> float:
    length, parts = 128_000 // 8, meter.scaled(32)

    @ray.remote(num_returns=parts)
    def scatter(row: int) -> list[NDArray[np.int64]]:
        return [np.full(length, row * parts + column) for column in range(parts)]

    @ray.remote
    def gather(*pieces: NDArray[np.int64]) -> list[int]:
        return [int(piece.sum()) for piece in pieces]

    def shuffle() -> list[list[int]]:
        rows = [scatter.remote(row) for row in range(parts)]
        return ray.get([gather.remote(*column) for column in zip(*rows, strict=True)])

    sums = length * np.arange(parts * parts).reshape(parts, parts)
    return meter.repeat(shuffle, parts * parts, sums.T.tolist())
