"""Cuts a stream of blocks into batches of one size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from localray.data.blocks import Block, concatenate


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
            yield concatenate([*held, block.slice(start, size - rows)])
            start += size - rows
            held, rows = [], 0
        if start < len(block):
            held.append(block.slice(start))
            rows += len(block) - start
    if held:
        yield concatenate(held)


def shuffled(blocks: Iterable[Block], buffer_size: int, seed: int | None) -> Iterator[Block]:
    """Each row that leaves is drawn from at least `buffer_size`, until the blocks run out."""
    random = np.random.default_rng(seed)
    held: list[Block] = []
    rows = 0

    def mix() -> Block:
        return concatenate(held).take(random.permutation(rows))

    for block in blocks:
        held.append(block)
        rows += len(block)
        if rows >= 2 * buffer_size:  # So that a row is copied twice on average, whatever the sizes.
            mixed = mix()
            held, rows = [mixed.slice(0, buffer_size)], buffer_size
            yield mixed.slice(buffer_size)
    if rows:
        yield mix()
