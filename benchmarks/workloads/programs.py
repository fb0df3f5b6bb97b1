"""Whole programs, timed from their first call to their answer, with the start of their actors."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from benchmarks.workload import CPUS, Meter, Ray, Reference, check, workload

Array: TypeAlias = NDArray[Any]
Step: TypeAlias = Callable[..., Any]

program = partial(workload, unit="s", skip={"pool", "dask"})


@program("Parameter server: 200 steps of 4 workers, on 400 kB of weights")
def parameter_server(ray: Ray, meter: Meter) -> float:
    """Least squares by synchronous gradient descent, in which each worker keeps its own shard."""
    steps, shards, rows, shape, rate = meter.scaled(200), 4, 32, (500, 100), 0.01

    def make_shard(seed: int) -> tuple[Array, Array]:
        random = np.random.default_rng(seed)
        return random.normal(size=(rows, shape[0])), random.normal(size=(rows, shape[1]))

    class Worker:
        def __init__(self, seed: int) -> None:
            self.inputs, self.targets = make_shard(seed)

        def gradient(self, weights: Array) -> Array:
            return self.inputs.T @ (self.inputs @ weights - self.targets) / rows

    class Server:
        def __init__(self) -> None:
            self.weights = np.zeros(shape)

        def apply(self, *gradients: Array) -> Array:
            self.weights = self.weights - rate * sum(gradients)
            return self.weights

    with meter.lap():
        server, worker_class = ray.remote(Server).remote(), ray.remote(Worker)
        workers = [worker_class.remote(seed) for seed in range(shards)]
        weights = server.apply.remote()
        for _ in range(steps):
            weights = server.apply.remote(*[worker.gradient.remote(weights) for worker in workers])
        trained = ray.get(weights)

    local_server, local_workers = Server(), [Worker(seed) for seed in range(shards)]
    for _ in range(steps):
        local_server.apply(*[worker.gradient(local_server.weights) for worker in local_workers])
    check(np.allclose(trained, local_server.weights), True)
    return meter.seconds


def sort_steps(meter: Meter) -> tuple[int, Step, Step, Step]:
    """The number of parts, and the sort's functions. They are local so that they go by value."""
    parts, length, limit = meter.scaled(32), meter.scaled(1_000_000), 2**40
    bounds = [limit * part // parts for part in range(1, parts)]

    def make_keys(seed: int) -> Array:
        return np.random.default_rng(seed).integers(limit, size=length)

    def split(seed: int) -> list[Array]:
        keys = np.sort(make_keys(seed))
        return np.split(keys, np.searchsorted(keys, bounds))

    def merge(*blocks: Array) -> Array:
        return np.sort(np.concatenate(blocks))

    return parts, make_keys, split, merge


def ideal_sort(meter: Meter) -> float:
    """The time of the sort's numpy work in one process, as if all CPUs shared it at no cost."""
    parts, _, split, merge = sort_steps(meter)
    with meter.lap():
        blocks = [split(seed) for seed in range(parts)]
        runs = [merge(*column) for column in zip(*blocks, strict=True)]
    check(len(runs), parts)
    return meter.seconds / CPUS


@program(
    "Shuffle sort: 256 MB in 32 by 32 blocks",
    reference=Reference("ideal", ideal_sort),
)
def shuffle_sort(ray: Ray, meter: Meter) -> float:
    parts, make_keys, split, merge = sort_steps(meter)
    splitter, merger = ray.remote(num_returns=parts)(split), ray.remote(merge)
    with meter.lap():
        blocks = [splitter.remote(seed) for seed in range(parts)]
        runs = ray.get([merger.remote(*column) for column in zip(*blocks, strict=True)])

    expected = np.concatenate([make_keys(seed) for seed in range(parts)])
    expected.sort()
    check(np.array_equal(np.concatenate(runs), expected), True)
    return meter.seconds


@program("Batch inference: 500 batches of 64 images, decoded by tasks and labelled by actors")
def batch_inference(ray: Ray, meter: Meter) -> float:
    batches, size, pixels, in_flight = meter.scaled(500), 64, 32 * 32 * 3, 4 * CPUS
    random = np.random.default_rng(0)
    # Whole numbers, so that sums are exact and no label depends on how BLAS orders them.
    layers = [
        random.integers(-1, 2, shape).astype(np.float32) for shape in [(pixels, 32), (32, 10)]
    ]

    def decode(seed: int) -> Array:
        raw = np.random.default_rng(seed).integers(256, size=(size, pixels), dtype=np.uint8)
        return raw.astype(np.float32) - 128

    class Model:
        def __init__(self, layers: list[Array]) -> None:
            self.hidden, self.output = layers

        def label(self, images: Array) -> list[int]:
            return (np.maximum(images @ self.hidden, 0) @ self.output).argmax(axis=1).tolist()

    with meter.lap():
        decoder, model_class, weights = ray.remote(decode), ray.remote(Model), ray.put(layers)
        models = [model_class.remote(weights) for _ in range(CPUS)]
        labels, pending = {}, {}
        for batch in range(batches):
            if len(pending) == in_flight:
                (ready,), _ = ray.wait(list(pending))
                labels[pending.pop(ready)] = ray.get(ready)
            pending[models[batch % CPUS].label.remote(decoder.remote(batch))] = batch
        labels.update(zip(pending.values(), ray.get(list(pending)), strict=True))

    model = Model(layers)
    check(labels, {batch: model.label(decode(batch)) for batch in range(batches)})
    return meter.seconds
