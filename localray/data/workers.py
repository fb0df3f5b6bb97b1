"""The tasks and actors that run a stage, and the two ways to hand them work."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import localray
from localray.data import blocks
from localray.data.blocks import Block
from localray.data.planning import Stage
from localray.data.sources import Read, Span
from localray.data.steps import Chain, Step
from localray.util.pools.roster import ActorState, PooledActor
from localray.util.pools.supervisor import ActorSupervisor

Work = Read | list[Span]
_Bounds = list[tuple[int, int]]

_RETRIES = 3  # The default of a task.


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


class Actors:
    """Work goes only to an actor that has started, so one that finds no place holds nothing up."""

    def __init__(self, stage: Stage) -> None:
        assert stage.pool
        options = {"num_cpus": 0, "max_restarts": _RETRIES, "max_task_retries": _RETRIES}
        actor_class = localray.remote(**{**options, **stage.compute.options})(_PoolWorker)
        self._supervisor = ActorSupervisor(actor_class)
        self._roster = self._supervisor.roster
        self._stage = stage
        self._initial_size = stage.pool.initial_size
        self._steps = localray.put(tuple(stage.steps))

    def submit(self, work: Work) -> Call:
        self._collect_answers(timeout=0)
        while not (actor := self._choose()):
            self._collect_answers(timeout=None)
        call = Call(*actor.handle.run.options(num_returns=2).remote(*_arguments(work)))
        self._roster.add_call(actor, call.size)
        return call

    def close(self, unfinished: Iterable[Call]) -> None:
        self._supervisor.kill_all()

    def _choose(self) -> PooledActor | None:
        """The actor for the next call, or None to wait. The pool doubles while all are busy."""
        actor = self._roster.least_busy()
        if actor and not actor.calls:
            return actor
        ready = len(self._roster.in_state(ActorState.READY))
        size = min(max(self._initial_size, 2 * ready), self._stage.most_actors)
        self._supervisor.grow(size, str(self._stage), self._steps)
        if self._roster.in_state(ActorState.STARTING):
            return None  # Work queues behind other work only when no further actor is on its way.
        return actor if actor and len(actor.calls) < self._stage.calls_per_actor else None

    def _collect_answers(self, timeout: float | None) -> None:
        for actor, ref in self._supervisor.wait(timeout):
            self._supervisor.collect(actor, ref)  # Raises a constructor's error, or a call's.


class _PoolWorker:
    def __init__(self, name: str, steps: tuple[Step, ...]) -> None:
        self._name = name
        self._chain = Chain(steps)

    def run(self, source: Read | _Bounds, *inputs: Block) -> tuple[Block, Size]:
        return _process(self._chain, source, inputs)

    def __repr__(self) -> str:
        return self._name  # The runtime puts this before what the user's class prints.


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
