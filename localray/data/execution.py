"""Streams a Dataset's blocks through its stages, in order.

Each stage is a generator that pulls from the one before it, and keeps a window of calls under way.
So nothing runs further ahead of the consumer than those windows, however much data there is.
"""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping

import localray
from localray.data import planning
from localray.data.blocks import divide
from localray.data.planning import Stage
from localray.data.sources import Reader, Span, Stored
from localray.data.steps import Step
from localray.data.workers import Actors, Call, Tasks, Work
from localray.exceptions import RayError
from localray.util.pools.runtime_watch import RuntimeWatch

_STORE_SHARE = 0.5  # Of the object store, for the results in all windows together.


def capacity() -> Mapping[str, float]:
    """The resources that this process's tasks can use. Starts the runtime, if there is none."""
    RuntimeWatch().check_alive()
    total = localray.cluster_resources()
    group = localray.util.get_current_placement_group()
    if (
        not group
        or not localray.get_runtime_context().should_capture_child_tasks_in_placement_group
    ):
        return total
    bundles = sum(map(Counter, group.bundle_specs), Counter[str]())
    return {**bundles, "object_store_memory": total["object_store_memory"]}


def execute(source: Stored | Reader, steps: tuple[Step, ...]) -> Generator[Span, None, None]:
    """Closing the generator ends every task and actor that it has started."""
    resources = capacity()
    spans: Iterable[Span]
    if isinstance(source, Stored):
        spans, stages = source.spans, planning.fuse(steps, None)
    else:
        reads, parts = source.plan(source.num_blocks or planning.default_num_blocks(resources))
        reading = Stage([source.name], source.compute)
        # Results that are to be split must pass through the store before the next step.
        stages = (
            planning.fuse(steps, reading) if parts == 1 else [reading, *planning.fuse(steps, None)]
        )
    planning.share(stages, resources)
    budget = _STORE_SHARE * resources["object_store_memory"] / max(1, len(stages))
    with contextlib.ExitStack() as running:

        def start(stage: Stage, work: Iterable[Work]) -> Iterator[Span]:
            return running.enter_context(contextlib.closing(_stream(stage, work, budget)))

        if not isinstance(source, Stored):
            spans = _split(start(stages.pop(0), reads), parts)
        for stage in stages:
            spans = start(stage, _bundles(spans, stage.steps[0].batch_size or 1))
        yield from spans


def _stream(stage: Stage, work: Iterable[Work], budget: float) -> Generator[Span, None, None]:
    runtime = RuntimeWatch()
    runner = Actors(stage) if stage.pool else Tasks(stage)
    calls: deque[Call] = deque()
    largest = 1  # Of the results so far, in bytes.

    def oldest() -> Span:
        nonlocal largest
        size = localray.get(calls[0].size)
        largest = max(largest, size.bytes)
        return Span(calls.popleft().block, 0, size.rows)

    def is_full() -> bool:
        return len(calls) >= min(stage.window, max(2, budget // largest))

    try:
        for piece in work:
            runtime.check_connected()
            calls.append(runner.submit(piece))
            while calls and (is_full() or localray.wait([calls[0].size], timeout=0)[0]):
                yield oldest()
        while calls:
            yield oldest()
    finally:
        # An abandoned iterator may be collected after its runtime has ended, with all its work.
        with contextlib.suppress(ValueError, RayError):
            runner.close(calls)


def _split(spans: Iterable[Span], parts: int) -> Iterator[Span]:
    return (span.cut(*bounds) for span in spans for bounds in divide(span.rows, parts))


def _bundles(spans: Iterable[Span], batch_size: int) -> Iterator[list[Span]]:
    """The input of each call: whole batches, but for the very last."""
    held: list[Span] = []
    rows = 0
    for span in spans:
        rows += span.rows
        if rows >= batch_size:
            rows %= batch_size
            yield [*held, span.cut(0, span.rows - rows)]
            held = [span.cut(span.rows - rows, span.rows)] if rows else []
        elif span.rows:
            held.append(span)
    if held:
        yield held
