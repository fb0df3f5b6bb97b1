"""One execution of a Dataset, and what the flows that are nested in it share."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from functools import cached_property, partial

import localray
from localray.data import planning
from localray.data.context import DataContext
from localray.data.execution import resources
from localray.data.execution.monitor import Monitor
from localray.data.execution.pipeline import Pipeline
from localray.data.execution.runners import Actors, Tasks
from localray.data.execution.scheduler import Scheduler
from localray.data.execution.worker import Program
from localray.data.flow import Flow, Span, Work
from localray.data.planning import Stage
from localray.data.stats import RunStats
from localray.exceptions import RayError
from localray.util.portability import note_unportable

_STORE_SHARE = 0.5  # Of the object store, for the results that wait in one flow.
_COUNTED = ("CPU", "GPU", "memory")


def execute(
    flow: Flow,
    context: DataContext,
    stats: RunStats,
    *,
    keeps_all: bool = False,
    left: threading.Event | None = None,
) -> Generator[Span, None, None]:
    """The results in order. Closing the generator ends every task and actor that it has started.

    So does setting `left`, from another thread. With `keeps_all`, results never wait for room.
    """
    for name in ("max_bad_rows", "max_bad_files", "on_bad_input"):
        if getattr(context, name):
            note_unportable(f"Ray ignores DataContext.{name}. Use max_errored_blocks.")
    monitor = Monitor(context, stats, left)
    with (
        monitor.status,
        contextlib.closing(Execution(context, monitor)) as run,
        contextlib.closing(run.stream(flow, keeps_all=keeps_all)) as spans,
    ):
        for span in spans:
            handed_over = time.monotonic()
            yield span
            stats.consumer_seconds += time.monotonic() - handed_over


class Execution:
    """The `Run` that flows are given."""

    def __init__(self, context: DataContext, monitor: Monitor) -> None:
        self.context = context
        self._monitor = monitor
        self._reserved = Counter[str]()  # By the pools of the flows that are running.
        # A block is made again most cheaply by the actor that made it, so where a node can be
        # lost, pools stay after their flow until another needs their place.
        self._parked: list[Actors] = []

    @cached_property
    def _total(self) -> Mapping[str, float]:
        return resources.capacity()

    @cached_property
    def _capacity(self) -> Mapping[str, float]:
        options = self.context.execution_options
        limits = options.resource_limits.to_resource_dict()
        excluded = options.exclude_resources.to_resource_dict()
        return {
            name: max(0, min(amount - excluded.get(name, 0), limits.get(name, math.inf)))
            for name, amount in self._total.items()
        }

    @property
    def cpus(self) -> int:
        return max(1, int(self._capacity.get("CPU", 0)))

    @cached_property
    def nodes(self) -> int:
        assert self._total
        return sum(node["Alive"] for node in localray.nodes())

    @property
    def store_bytes(self) -> int:
        return int(self._total["object_store_memory"])

    @property
    def budget(self) -> int:
        return int(min(_STORE_SHARE * self.store_bytes, self._capacity["object_store_memory"]))

    @property
    def default_num_blocks(self) -> int:
        return planning.default_num_blocks(self._capacity)

    def collect(self, flow: Flow, *, in_store: bool = False) -> list[Span]:
        return list(self.stream(flow, in_store=in_store, keeps_all=True))

    def stream(
        self, flow: Flow, *, in_store: bool = False, keeps_all: bool = False
    ) -> Generator[Span, None, None]:
        flow = flow.resolved(self)
        stages = planning.fuse(flow, flow.split(self) if callable(flow.split) else flow.split)
        programs = [self._program(stage, in_store and stage is stages[-1]) for stage in stages]
        with contextlib.ExitStack() as stack:
            work = iter(flow.work(self))
            if isinstance(work, Generator):
                stack.enter_context(contextlib.closing(work))
            if is_done := flow.is_done:
                work = (it for it in work if not _is_skipped(it, is_done))
            # The flows before an exchange run here, and end before this one's pools start.
            if (first := next(work, None)) is None:
                return
            work = itertools.chain([first], work)
            only = stages[0]
            if stages == [only] and not only.transforms and only.limit is None and only.split == 1:
                while isinstance(first := next(work, None), Span):
                    yield first
                if first is None:
                    return
                work = itertools.chain([first], work)
            runners = stack.enter_context(self._runners(stages, programs, keeps_all))
            scheduler = Scheduler(stages, self.budget, keeps_all=keeps_all, by_origin=bool(is_done))
            pipeline = Pipeline(
                scheduler,
                runners,
                self._monitor,
                most_free_cpus=lambda: max(self._free_cpus()),
                keeps_actors=any(stage.pool for stage in stages) and self.nodes > 1,
            )
            yield from pipeline.run(work)

    def close(self) -> None:
        self._end_parked()
        self._monitor.close()

    def _program(self, stage: Stage, in_store: bool) -> Program:
        steps = [
            (partial(it.apply, it.prepare(self)) if it.prepare else it.apply, it.code)
            for it in stage.transforms
        ]
        context = self.context.copy()
        context.on_bad_input = None  # It runs here, and need not be picklable.
        return Program(str(stage), steps, stage.limit, in_store, context)

    @contextlib.contextmanager
    def _runners(
        self, stages: list[Stage], programs: list[Program], keeps_all: bool
    ) -> Iterator[list[Tasks | Actors]]:
        if any(stage.pool or stage.compute.needs.keys() - {"CPU"} for stage in stages):
            self._end_parked()
        # CPUs are left out, since a flow that finds none free runs without.
        capacity = {
            name: amount - (name != "CPU") * self._reserved[name]
            for name, amount in self._capacity.items()
        }
        free_cpus = min(sum(self._free_cpus()), self._total.get("CPU", 0) - self._reserved["CPU"])
        is_limited = any(self._capacity.get(it) != self._total.get(it) for it in _COUNTED)
        held = planning.share(stages, capacity, free_cpus, is_limited=is_limited)
        selector = self.context.execution_options.label_selector
        options = {"label_selector": selector} if selector else {}
        runners: list[Tasks | Actors] = []
        for stage, program in zip(stages, programs, strict=True):
            if stage.pool:
                runners.append(Actors(stage, program, options, may_lose_blocks=self.nodes > 1))
                continue
            # A paused task lends only its CPUs, so it must hold nothing else that others wait for.
            pauses = not (keeps_all and stage is stages[-1]) and not any(
                other.compute.needs.keys() & stage.compute.needs.keys() - {"CPU"}
                for other in stages
                if other is not stage and not other.pool
            )
            runners.append(Tasks(stage, program, options, pauses=pauses))
        self._reserved.update(held)
        try:
            yield runners
        finally:
            self._reserved.subtract(held)
            self._parked += [runner for runner in runners if isinstance(runner, Actors)]
            if self._parked and vars(self).get("nodes", 1) == 1:
                self._end_parked()

    def _free_cpus(self) -> list[float]:
        return resources.free_cpus(self._total.get("CPU", 0))

    def _end_parked(self) -> None:
        while self._parked:
            with contextlib.suppress(ValueError, RayError):  # The runtime has ended, and they too.
                self._parked.pop().close()


def _is_skipped(item: Work | Span, is_done: Callable[[Hashable], bool]) -> bool:
    key = item.key if isinstance(item, Work) else item.origin
    return key is not None and is_done(key)
