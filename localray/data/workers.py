"""The tasks and actors that run a stage, and the two ways to hand them work."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import localray
from localray.data import blocks
from localray.data.blocks import Block
from localray.data.planning import Stage
from localray.data.sources import Read, Span
from localray.data.steps import Chain, Step

Work = Read | list[Span]
_Bounds = list[tuple[int, int]]

_RETRIES = 3  # As for a task.


class Size(NamedTuple):
    rows: int
    bytes: int


class Call(NamedTuple):
    """The size is a result of its own, so that the consumer need not fetch a block to route it."""

    block: localray.ObjectRef[Block]
    size: localray.ObjectRef[Size]


class Tasks:
    def __init__(self, stage: Stage) -> None:
        options = {"name": str(stage), **stage.compute.options}
        self._task: Any = localray.remote(num_returns=2, **options)(_run)
        self._steps = localray.put(tuple(stage.steps))

    def submit(self, work: Work) -> Call:
        return Call(*self._task.remote(self._steps, *_arguments(work)))

    def close(self, unfinished: Iterable[Call]) -> None:
        for call in unfinished:
            # An interrupt could land in an import, and leave the worker with half a module.
            localray.cancel(call.size, force=True)


@dataclass(eq=False)
class _Actor:
    handle: Any
    starting: localray.ObjectRef[Any] | None
    calls: set[localray.ObjectRef[Any]] = field(default_factory=set)


class Actors:
    """Work goes only to an actor that has started, so one that finds no place holds nothing up."""

    def __init__(self, stage: Stage) -> None:
        assert stage.pool
        options = {"num_cpus": 0, "max_restarts": _RETRIES, "max_task_retries": _RETRIES}
        self._class = localray.remote(**{**options, **stage.compute.options})(_PoolWorker)
        self._stage = stage
        self._initial_size = stage.pool.initial_size
        self._steps = localray.put(tuple(stage.steps))
        self._actors: list[_Actor] = []

    def submit(self, work: Work) -> Call:
        self._take_news(timeout=0)
        while not (actor := self._choose()):
            self._take_news(timeout=None)
        call = Call(*actor.handle.run.options(num_returns=2).remote(*_arguments(work)))
        actor.calls.add(call.size)
        return call

    def close(self, unfinished: Iterable[Call]) -> None:
        for actor in self._actors:
            localray.kill(actor.handle)

    def _choose(self) -> _Actor | None:
        started = [actor for actor in self._actors if actor.starting is None]
        actor = min(started, key=lambda actor: len(actor.calls), default=None)
        if actor and not actor.calls:
            return actor
        wanted = min(max(self._initial_size, 2 * len(started)), self._stage.most_actors)
        while len(self._actors) < wanted:
            handle = self._class.remote(str(self._stage), self._steps)
            self._actors.append(_Actor(handle, handle.__ray_ready__.remote()))
        # Work queues behind other work only when no further actor is on its way.
        is_complete = len(started) == len(self._actors)
        has_room = actor and len(actor.calls) < self._stage.calls_per_actor
        return actor if is_complete and has_room else None

    def _take_news(self, timeout: float | None) -> None:
        refs = [ref for a in self._actors for ref in ([a.starting] if a.starting else a.calls)]
        count = len(refs) if timeout == 0 else 1
        ready = set(localray.wait(refs, num_returns=count, timeout=timeout)[0])
        localray.get(list(ready))  # Raises a constructor's error, or a call's.
        for actor in self._actors:
            actor.calls -= ready
            if actor.starting in ready:
                actor.starting = None


class _PoolWorker:
    def __init__(self, name: str, steps: tuple[Step, ...]) -> None:
        self._name = name
        self._chain = Chain(steps)

    def run(self, source: Read | _Bounds, *inputs: Block) -> tuple[Block, Size]:
        return _process(self._chain, source, inputs)

    def __repr__(self) -> str:
        return self._name  # It labels what the user's class prints.


def _run(steps: tuple[Step, ...], source: Read | _Bounds, *inputs: Block) -> tuple[Block, Size]:
    return _process(Chain(steps), source, inputs)


def _arguments(work: Work) -> list[Any]:
    """Each ref is an argument of its own, so that the call is placed near its blocks."""
    if callable(work):
        return [work]
    return [[(span.start, span.rows) for span in work], *(span.ref for span in work)]


def _process(chain: Chain, source: Read | _Bounds, inputs: tuple[Block, ...]) -> tuple[Block, Size]:
    if callable(source):
        block = source()
    else:
        pairs = zip(inputs, source, strict=True)
        block = blocks.concatenate(whole.slice(*bounds) for whole, bounds in pairs)
    block = blocks.compact(chain(block))
    return block, Size(block.num_rows, block.nbytes)
