"""Groups a Dataset's steps into stages, and shares the resources among them. No I/O."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from localray.data.compute import ActorPoolStrategy, Compute
from localray.data.steps import Step

_FEWEST_BLOCKS = 16
_AHEAD = 2  # Calls under way for each that can run, so that no process waits for the consumer.


@dataclass
class Stage:
    """What one task or actor call does to a block."""

    names: list[str]
    compute: Compute
    steps: list[Step] = field(default_factory=list)
    window: int = 1  # The most results that are under way, or done and not yet passed on.
    most_actors: int = 0

    @property
    def pool(self) -> ActorPoolStrategy | None:
        strategy = self.compute.strategy
        return strategy if isinstance(strategy, ActorPoolStrategy) else None

    @property
    def calls_per_actor(self) -> int:
        return (self.pool and self.pool.max_tasks_in_flight_per_actor) or _AHEAD

    def __str__(self) -> str:
        return ".".join(self.names)


def default_num_blocks(capacity: Mapping[str, float]) -> int:
    return max(_FEWEST_BLOCKS, _AHEAD * int(capacity.get("CPU", 0)))


def fuse(steps: tuple[Step, ...], first: Stage | None) -> list[Stage]:
    """Neighbours that need the same share a task, and their blocks stay out of the store."""
    stages = [first] if first else []
    for step in steps:
        # Full batches may take rows from several blocks, so such a step starts a stage.
        if not stages or stages[-1].pool or stages[-1].compute != step.compute or step.batch_size:
            stages.append(Stage([], step.compute))
        stages[-1].names.append(str(step))
        stages[-1].steps.append(step)
    return stages


def share(stages: list[Stage], capacity: Mapping[str, float]) -> None:
    """Size the pools and windows, so that no stage can hold what another needs to go on."""
    pools = [(stage, stage.pool) for stage in stages if stage.pool]
    tasks = [stage for stage in stages if not stage.pool]
    cpus = max(1.0, capacity.get("CPU", 0))
    spare = defaultdict(float, capacity)
    for stage, pool in pools:
        _check_fit(stage, pool.initial_size, spare, capacity)
        for name, amount in stage.compute.needs.items():
            spare[name] -= pool.initial_size * amount
    for stage in tasks:
        if spare["CPU"] < stage.compute.needs.get("CPU", 0) <= cpus:
            # The actors would hold the CPUs for as long as they wait for these very tasks.
            stage.compute = replace(stage.compute, options={**stage.compute.options, "num_cpus": 0})
        _check_fit(stage, 1, spare, capacity)
        fitting = [spare[name] / amount for name, amount in stage.compute.needs.items()]
        limit = getattr(stage.compute.strategy, "size", None)
        stage.window = limit or _AHEAD * max(1, int(min(fitting, default=cpus)))
    for name in spare:  # What is left for pools to grow into, once any one task can run.
        spare[name] -= max((stage.compute.needs.get(name, 0) for stage in tasks), default=0)
    for stage, pool in pools:
        room = [spare[name] / len(pools) / amount for name, amount in stage.compute.needs.items()]
        most = min(pool.max_size, pool.initial_size + min(room, default=math.inf))
        stage.most_actors = max(pool.initial_size, int(cpus if math.isinf(most) else most))
        stage.window = stage.most_actors * stage.calls_per_actor


def _check_fit(
    stage: Stage, count: int, spare: Mapping[str, float], capacity: Mapping[str, float]
) -> None:
    for name, amount in stage.compute.needs.items():
        if count * amount > spare[name] + 1e-6:  # Sums of fractions are not exact.
            total = capacity.get(name, 0)
            raise ValueError(
                f"{stage} needs {count} x {amount:g} {name}, but there are {total:g} in all, and "
                f"the actors of other steps hold {total - spare[name]:g}. Lower its concurrency "
                "or its resources, or give init() more."
            )
