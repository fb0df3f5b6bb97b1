"""Groups a flow's steps into stages, and shares the resources among them. No I/O."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from localray.data.compute import ActorPoolStrategy, Compute, TaskPoolStrategy
from localray.data.flow import Flow, Head, Transform

_FEWEST_BLOCKS = 16
_AHEAD = 2  # Calls under way for each that can run, so that no process waits for the consumer.
_MOST_FUSED = 50  # Each step of a task nests some generators, and Python limits their depth.
_ANYWHERE = Compute(TaskPoolStrategy(), {})


@dataclass(eq=False)
class Stage:
    """What one task or actor call does. The first stage of a flow also runs its Work."""

    names: list[str]
    compute: Compute = _ANYWHERE
    transforms: list[Transform] = field(default_factory=list)
    limit: int | None = None  # The rows after which it ends.
    split: int = 1  # The number of spans that each of its results is cut into.
    window: int = 1  # The most calls that are under way.
    most_actors: int = 0

    @property
    def pool(self) -> ActorPoolStrategy | None:
        strategy = self.compute.strategy
        return strategy if isinstance(strategy, ActorPoolStrategy) else None

    @property
    def calls_per_actor(self) -> int:
        threads: int = self.compute.options.get("max_concurrency", 1)
        return (self.pool and self.pool.max_tasks_in_flight_per_actor) or _AHEAD * threads

    def give_up_cpus(self) -> None:
        """Run without reserving a CPU, because none will become free."""
        self.compute = replace(self.compute, options={**self.compute.options, "num_cpus": 0})

    def __str__(self) -> str:
        return "->".join(self.names)


def default_num_blocks(capacity: Mapping[str, float]) -> int:
    return max(_FEWEST_BLOCKS, _AHEAD * int(capacity.get("CPU", 0)))


def fuse(flow: Flow, split: int = 1) -> list[Stage]:
    """Neighbours that need the same share a task, and their blocks stay out of the store."""
    stages = [Stage([flow.name], flow.compute or _ANYWHERE)]
    for step in flow.steps:
        last = stages[-1]
        if isinstance(step, Head):
            last.limit = step.rows if last.limit is None else min(last.limit, step.rows)
            continue
        if split > 1 and (not isinstance(step, Transform) or step.code):
            last.split, split = split, 1
        if isinstance(step, Transform):
            if not _can_join(last, step):
                stages.append(last := Stage([]))
            last.compute = step.compute or last.compute
            last.names.append(step.name)
            last.transforms.append(step)
    return stages


def _can_join(stage: Stage, step: Transform) -> bool:
    # Limits, splits and the gathering of rows from several blocks happen between two stages.
    if stage.limit is not None or stage.split > 1 or step.min_rows:
        return False
    if len(stage.transforms) >= _MOST_FUSED:
        return False
    if step.compute is None:
        return True
    is_pool = isinstance(step.compute.strategy, ActorPoolStrategy)
    return not is_pool and (stage.compute is _ANYWHERE or stage.compute == step.compute)


def share(
    stages: list[Stage],
    capacity: Mapping[str, float],
    free_cpus: float = math.inf,
    *,
    is_limited: bool = False,
) -> dict[str, float]:
    """Size the pools and windows, so that no stage can hold what another needs to go on.

    `free_cpus` are those that nobody else holds for good. `is_limited` says that the cluster has
    more than `capacity`. Returns the most that the pools hold.
    """
    pools = [(stage, stage.pool) for stage in stages if stage.pool]
    tasks = [stage for stage in stages if not stage.pool]
    cpus = max(1.0, capacity.get("CPU", 0))
    spare = defaultdict(float, capacity)
    for stage, pool in pools:
        _check_fit(stage, pool.initial_size, spare, capacity)
        for name, amount in stage.compute.needs.items():
            spare[name] -= pool.initial_size * amount
    if (held_by_others := capacity.get("CPU", 0) - free_cpus) > spare["CPU"] + 1e-6:
        for stage, _ in pools:
            stage.give_up_cpus()
        spare["CPU"] = free_cpus
    else:
        spare["CPU"] -= max(0, held_by_others)
    for stage in tasks:
        if spare["CPU"] < stage.compute.needs.get("CPU", 0) <= cpus:
            stage.give_up_cpus()  # The actors hold them for as long as they wait for these tasks.
        _check_fit(stage, 1, spare, capacity)
        fitting = [spare[name] / amount for name, amount in stage.compute.needs.items()]
        # Tasks are sent ahead only where the runtime will keep them waiting.
        ahead = _AHEAD if fitting and not is_limited else 1
        window = ahead * max(1, int(min(fitting, default=cpus)))
        stage.window = getattr(stage.compute.strategy, "size", None) or window
    for name in spare:  # What is left for pools to grow into, once any one task can run.
        spare[name] -= max((stage.compute.needs.get(name, 0) for stage in tasks), default=0)
    held: defaultdict[str, float] = defaultdict(float)
    for stage, pool in pools:
        room = [spare[name] / len(pools) / amount for name, amount in stage.compute.needs.items()]
        most = min(pool.max_size, pool.initial_size + min(room, default=math.inf))
        stage.most_actors = max(pool.initial_size, int(cpus if math.isinf(most) else most))
        stage.window = stage.most_actors * stage.calls_per_actor
        for name, amount in stage.compute.needs.items():
            held[name] += stage.most_actors * amount
    return held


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
