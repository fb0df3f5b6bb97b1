"""What it costs when several actors load the same stored torch weights.

Each row starts an engine of its own. In a store that other rows had used, the weights would land
on pages that were counted before, and seem to take no memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.processes import Processes
from benchmarks.workload import Meter, Ray, check
from benchmarks.workloads.cluster import cluster_workload

PATIENCE = 30  # Seconds for an engine's work in the background to end.


def make_state_dict(meter: Meter) -> dict[str, Any]:
    import torch

    return {f"layers.{i}.weight": torch.rand(1000, 1000) for i in range(meter.scaled(50))}


@contextmanager
def waiting_replicas(ray: Ray, meter: Meter) -> Iterator[list[Any]]:
    """Start the engine, and actors that have imported torch and used it once."""

    class Replica:
        def load(self, state_dict: dict[str, Any]) -> list[float]:
            """Keep the tensors, as `load_state_dict(assign=True)` does, and read every weight."""
            self.state_dict = state_dict
            return [tensor.sum().item() for tensor in state_dict.values()]

    import torch

    ray.init(**ENGINES[ray.__name__].init_options)
    try:
        replica_class = ray.remote(Replica)
        replicas = [replica_class.remote() for _ in range(meter.scaled(4))]
        sums = ray.get([replica.load.remote({"bias": torch.ones(3)}) for replica in replicas])
        check(sums, [[3.0]] * len(replicas))
        yield replicas
    finally:
        ray.shutdown()


def settled_processes() -> Processes:
    processes = Processes.of_this_session()
    processes.wait_until_quiet(timeout=PATIENCE)
    return processes


def check_sums(results: list[list[float]], state_dict: dict[str, Any]) -> None:
    expected = [tensor.sum().item() for tensor in state_dict.values()]
    check([np.allclose(sums, expected) for sums in results], [True] * len(results))


@cluster_workload("Four actors each load a stored 200 MB state dict", "ms", needs="torch")
def state_dict_load(ray: Ray, meter: Meter) -> float:
    with waiting_replicas(ray, meter) as replicas:
        state_dict = make_state_dict(meter)
        stored = ray.put(state_dict)
        settled_processes()
        with meter.lap():
            results = ray.get([replica.load.remote(stored) for replica in replicas])
    check_sums(results, state_dict)
    return 1000 * meter.seconds


@cluster_workload("Memory that storing and loading that state dict adds (PSS)", "MB", needs="torch")
def state_dict_memory(ray: Ray, meter: Meter) -> float:
    with waiting_replicas(ray, meter) as replicas:
        state_dict = make_state_dict(meter)
        before = settled_processes().pss()
        stored = ray.put(state_dict)
        results = ray.get([replica.load.remote(stored) for replica in replicas])
        after = settled_processes().pss()
    check_sums(results, state_dict)
    return (after - before) / 1e6
