"""Trades DataFrames with other libraries as refs, so that no row passes through the caller."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import localray
from localray.data import blocks
from localray.data.blocks import Block
from localray.data.sources import Span, Stored


def store_frames(refs: list[localray.ObjectRef[Any]]) -> Stored:
    convert = localray.remote(_to_block)
    made: list[Any] = [convert.options(num_returns=2).remote(ref) for ref in refs]
    lengths = localray.get([length for _, length in made])
    spans = (Span(block, 0, rows) for (block, _), rows in zip(made, lengths, strict=True))
    return Stored("from_pandas_refs", tuple(spans))


def frames_of(spans: Iterable[Span]) -> list[localray.ObjectRef[Any]]:
    convert = localray.remote(_to_frame)
    return [convert.remote(*span[:3]) for span in spans]


def _to_block(frame: Any) -> tuple[Block, int]:
    if not blocks.is_frame(frame):
        raise TypeError(f"Each ref must hold a DataFrame, but one holds {type(frame).__name__}.")
    return blocks.compact(blocks.from_frame(frame)), len(frame)


def _to_frame(block: Block, start: int, stop: int) -> Any:
    return blocks.to_frame(block.slice(start, stop - start))
