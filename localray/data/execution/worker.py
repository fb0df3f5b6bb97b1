"""What the tasks and actors of a stage do.

A call is a generator that yields pairs: a block, and then its `Label`. The consumer fetches only
the labels, so it routes blocks without touching them.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import localray
from localray.data import blocks
from localray.data.batching import Sizer
from localray.data.blocks import Block
from localray.data.context import DataContext
from localray.data.flow import Piece, rows_of
from localray.data.task import Report, Task
from localray.data.user_code import Function, UserCode
from localray.experimental import in_store

Apply = Callable[..., Iterable[Block | Piece]]

# glibc keeps twice as much free memory as the largest piece that it has seen freed, up to 32 MiB
# (see mallopt). Otherwise it would return a block's arrays, and fault each page in for the next.
np.empty(30 * 2**20, np.uint8)


@dataclass(frozen=True)
class Program:
    """A stage, as its workers need it. It is stored once for all of them."""

    name: str
    steps: list[tuple[Apply, UserCode | None]]
    limit: int | None
    in_store: bool
    context: DataContext


class Order(NamedTuple):
    """What sets one call apart. The blocks follow as arguments, so that it runs near them."""

    index: int  # type: ignore[assignment]
    origin: Hashable
    make: Apply | None
    bounds: list[tuple[int, int, int]]  # Of each input: the position of its block, and its rows.


class Cost(NamedTuple):
    seconds: list[float]  # Of making the inputs, and then of each step.
    cpu_seconds: float


class Label(NamedTuple):
    rows: int | None  # None if the pair holds no result, and only ends the call.
    nbytes: int
    note: Any
    reports: list[Report]
    cost: Cost | None  # Only the last has it.


def run_task(program: Program, order: Order, *inputs: Block) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        yield from _run(program, _start(program, stack), order, inputs)


class PoolWorker:
    """With `takes_turns` the actor has several threads, and user code still sees only one.

    That is for clusters. A call that makes a lost block again must get past a paused one, which
    may be waiting for that very block to be consumed.
    """

    def __init__(self, program: Program, takes_turns: bool) -> None:
        self._program = program
        self._stack = contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1) if takes_turns else None
        self._steps: list[Apply] = []
        self._is_closed = False
        self._in_turn(self._construct)

    def run(self, order: Order, *inputs: Block) -> Iterator[Any]:
        items = _run(self._program, self._steps, order, inputs)
        has_given_all = False  # After that, the pool may end without waiting for the reply.
        while (item := self._in_turn(partial(self._next, items))) is not self:
            has_given_all = isinstance(item, Label) and item.cost is not None
            yield item
            del item
        if self._is_closed and not has_given_all:
            # This call rebuilds a lost block, and the steps are gone. The stand-in takes it over
            # once this actor is dead.
            localray.kill(localray.get_runtime_context().current_actor)
            threading.Event().wait()

    def close(self) -> None:
        """Call the user's `__ray_shutdown__`, and drop the instance so that `__del__` runs."""
        self._in_turn(self._clean_up)
        gc.collect()  # It may be in a cycle, as with the traceback of a cancelled call.

    def _construct(self) -> None:
        with Task(0, None, self._program.context).running():
            self._steps = _start(self._program, self._stack)

    def _next(self, items: Iterator[Any]) -> Any:
        return self if self._is_closed else next(items, self)

    def _clean_up(self) -> None:
        self._is_closed = True
        self._steps.clear()
        self._stack.close()

    def _in_turn(self, function: Callable[[], Any]) -> Any:
        if not self._thread:
            return function()
        return self._thread.submit(contextvars.copy_context().run, function).result()

    def __repr__(self) -> str:
        return self._program.name  # The runtime puts this before what the user's class prints.


def _start(program: Program, stack: contextlib.ExitStack) -> list[Apply]:
    def started(code: UserCode) -> Function:
        return stack.enter_context(contextlib.closing(code.start()))

    return [partial(apply, started(code)) if code else apply for apply, code in program.steps]


def _run(
    program: Program, steps: list[Apply], order: Order, stored: tuple[Block, ...]
) -> Iterator[Any]:
    task = Task(order.index, order.origin, program.context)
    cpu_before = time.process_time()
    seconds = [0.0] * (len(steps) + 1)  # Each includes those before it, which it pulls from.
    inputs = [rows_of(stored[position], start, stop) for position, start, stop in order.bounds]
    make = partial(order.make, *inputs) if order.make else partial(iter, inputs)
    stream = _timed(make, seconds, 0)
    for position, step in enumerate(steps, 1):
        stream = _timed(partial(step, _blocks_of(stream)), seconds, position)

    def label(rows: int | None, nbytes: int, note: Any, is_last: bool) -> Label:
        reports, task.reports = task.reports, []
        own = [total - before for before, total in zip([0.0, *seconds], seconds, strict=False)]
        cost = Cost(own, time.process_time() - cpu_before) if is_last else None
        return Label(rows, nbytes, note, reports, cost)

    results = _sized(stream, program.limit)
    is_last = False
    while not is_last:
        with task.running():  # Not across a yield, where the worker may run something else.
            pieces, is_last = next(results)
        for position, (block, note) in enumerate(pieces, 1):
            if block is None or not block.num_columns:
                yield None
            else:
                yield in_store(block) if program.in_store else block
            rows, nbytes = (0, 0) if block is None else (len(block), blocks.size_of(block))
            yield label(rows, nbytes, note, is_last and position == len(pieces))
        if is_last and not pieces:
            yield None
            yield label(None, 0, None, True)
        pieces, block = [], None  # They are freed before the next are made.


def _timed(
    start: Callable[[], Iterable[Block | Piece]], seconds: list[float], position: int
) -> Iterator[Block | Piece]:
    began = time.perf_counter()
    for item in start():
        seconds[position] += time.perf_counter() - began
        yield item
        began = time.perf_counter()
    seconds[position] += time.perf_counter() - began


def _blocks_of(stream: Iterator[Block | Piece]) -> Iterator[Block]:
    found = (item.block if isinstance(item, Piece) else item for item in stream)
    return (block for block in found if block is not None)


def _sized(
    stream: Iterator[Block | Piece], limit: int | None
) -> Iterator[tuple[list[Piece], bool]]:
    """The results as they become ready to store, and whether those are the last."""
    sizer = Sizer()
    for item in stream:
        block = item.block if isinstance(item, Piece) else item
        if limit is not None and block is not None:
            block = block.slice(0, min(limit, len(block)))
            limit -= len(block)
        if isinstance(item, Piece):
            ready = [*map(Piece, sizer.flush()), Piece(block, item.note)]
        else:
            ready = [*map(Piece, sizer.add(block))]
        if limit == 0 and block is not None and block.num_columns:
            yield [*ready, *map(Piece, sizer.flush())], True
        elif ready:
            yield ready, False
    yield [*map(Piece, sizer.flush())], True
