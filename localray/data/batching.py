"""Cuts and joins a stream of blocks, by rows or by bytes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from localray.data.blocks import Block, concatenate, consolidated, divide, part, size_of, take
from localray.data.context import DataContext


def batches(blocks: Iterable[Block], size: int | None) -> Iterator[Block]:
    """Only the last is shorter, and none is empty. Without a size, each block is a batch."""
    held: list[Block] = []
    rows = 0
    for block in filter(len, blocks):
        if size is None:
            yield block
            continue
        start = 0
        while rows + len(block) - start >= size:
            rest = block.slice(start, size - rows)
            yield concatenate([*held, rest]) if held else rest
            start += size - rows
            held, rows = [], 0
        if start < len(block):
            held.append(part(block, start))
            rows += len(block) - start
    if held:
        yield concatenate(held)


def shuffled(blocks: Iterable[Block], buffer_size: int, seed: int | None) -> Iterator[Block]:
    """Each row that leaves is drawn from at least `buffer_size`, until the blocks run out."""
    random = np.random.default_rng(seed)
    held: list[Block] = []
    rows = 0

    def mix() -> Block:
        return take(concatenate(held), random.permutation(rows))

    for block in blocks:
        held.append(block)
        rows += len(block)
        if rows >= 2 * buffer_size:  # So that a row is copied twice on average, whatever the sizes.
            mixed = mix()
            held, rows = [mixed.slice(0, buffer_size)], buffer_size
            yield part(mixed, buffer_size)
    if rows:
        yield mix()


def reblocked(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join small blocks and cut large ones. There is always at least one."""
    sizer = Sizer()
    for block in blocks:
        yield from sizer.add(block)
    yield from sizer.finish()


class Sizer:
    """Makes blocks of between half the target size and all of it, as far as the rows allow."""

    def __init__(self) -> None:
        self._most = DataContext.get_current().target_max_block_size or math.inf
        self._held: list[Block] = []
        self._size = 0
        self.has_given = False

    def add(self, block: Block) -> list[Block]:
        self._held.append(block)
        self._size += size_of(block)
        return self.flush() if 2 * self._size >= self._most else []

    def flush(self) -> list[Block]:
        held, size = self._held, self._size
        self._held, self._size = [], 0
        if not held or (self.has_given and not any(held)):
            return []
        self.has_given = True
        block = held[0] if len(held) == 1 else consolidated(concatenate(held))
        if size <= self._most:
            return [block]
        bounds = divide(len(block), math.ceil(size / self._most))
        return [block.slice(start, stop - start) for start, stop in bounds]

    def finish(self) -> list[Block]:
        return self.flush() or ([] if self.has_given else [concatenate([])])
