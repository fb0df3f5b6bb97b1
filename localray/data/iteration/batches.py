"""Turns a stream of spans into the batches that a loop asks for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from localray.data import batching, blocks, columns
from localray.data.blocks import Block
from localray.data.checks import check_count, check_optional_count
from localray.data.flow import Span
from localray.data.iteration.prefetch import prefetched

Pass = Callable[[threading.Event], Generator[Span, None, None]]

# Converting a batch and handing it to another thread cost more than a small one is worth, so
# batches are made in runs of up to so many bytes, and so many batches.
_RUN_BYTES, _RUN_BATCHES = 2**22, 256


@dataclass(frozen=True)
class Batches:
    """Each loop over it is a new pass."""

    spans: Pass
    prefetch: int
    size: int | None
    format: str | None
    drop_last: bool
    shuffle_buffer_size: int | None
    shuffle_seed: int | None
    finish: Callable[[Any], Any] | None = None  # It is applied to each batch, ahead of the loop.
    writable: bool = False

    def __post_init__(self) -> None:
        check_count("prefetch_batches", self.prefetch, at_least=0)
        check_optional_count("batch_size", self.size)
        check_optional_count("local_shuffle_buffer_size", self.shuffle_buffer_size)
        check_optional_count("local_shuffle_seed", self.shuffle_seed, at_least=0)
        blocks.check_format(self.format)
        if self.shuffle_buffer_size and self.size is None:
            raise ValueError("local_shuffle_buffer_size needs a batch_size.")

    def __iter__(self) -> Generator[Any, None, None]:
        with contextlib.closing(prefetched(self._runs, self.prefetch)) as runs:
            for run in runs:
                yield from run

    def _runs(self, left: threading.Event) -> Generator[list[Any], None, None]:
        with contextlib.closing(self.spans(left)) as spans:
            stream: Iterator[Block] = (span.fetch() for span in spans if span.rows)
            if size := self.shuffle_buffer_size:
                stream = batching.shuffled(stream, size, self.shuffle_seed)
            for block in self._whole_batches(stream):
                if self.finish:
                    yield from ([self.finish(batch)] for batch in self._converted(block))
                else:
                    yield self._converted(block)

    def _whole_batches(self, stream: Iterable[Block]) -> Iterator[Block]:
        """Blocks whose lengths are multiples of the batch size, but for the last."""
        if (size := self.size) is None:
            yield from stream
            return
        held: list[Block] = []
        rows = 0
        for block in stream:
            start = min(len(block), -rows % size)  # These rows complete the batch that is held.
            if start:
                held.append(block.slice(0, start))
                rows += start
            if rows == size:
                yield blocks.concatenate(held)
                held, rows = [], 0
            end = len(block) - (len(block) - start) % size
            fitting = len(block) * _RUN_BYTES // max(1, blocks.size_of(block)) // size
            step = size * max(1, min(fitting, _RUN_BATCHES))
            for first in range(start, end, step):
                yield block.slice(first, min(step, end - first))
            if end < len(block):
                held, rows = [blocks.part(block, end)], len(block) - end
        if held and not self.drop_last:
            yield blocks.concatenate(held)

    def _converted(self, block: Block) -> list[Any]:
        size = self.size or len(block)
        starts = range(0, len(block), size)
        # A null changes the dtype of its own batch, and must not change that of the others.
        has_gaps = any(map(columns.has_gaps, block.columns))
        if has_gaps or self.format not in ("default", "numpy"):
            parts = (blocks.part(block, start, start + size) for start in starts)
            return [blocks.to_batch(part, self.format, writable=self.writable) for part in parts]
        arrays = blocks.to_batch(block, self.format, writable=self.writable).items()
        return [{name: array[start : start + size] for name, array in arrays} for start in starts]


@dataclass(frozen=True)
class Rows:
    """Each loop over it is a new pass."""

    spans: Pass

    def __iter__(self) -> Generator[blocks.Row, None, None]:
        with contextlib.closing(self.spans(threading.Event())) as spans:
            for span in spans:
                for run in blocks.runs_of_rows(span.fetch()):
                    yield from run
