"""Sorts rows into the directories of Hive's partitioning, and gathers enough of them for a file."""

from __future__ import annotations

import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localray.data import blocks, columns
from localray.data.blocks import Block
from localray.data.datasource.partitioning import HIVE_DEFAULT_PARTITION
from localray.data.flow import Piece, Span


def grouped(block: Block, keys: Sequence[str]) -> tuple[Block, list[tuple[str, int, int]]]:
    """The rows with each partition's together and in order, and its directory and bounds."""
    blocks.require(keys, block.column_names)
    if len(keys) == block.num_columns:
        raise ValueError("partition_cols names every column, which leaves none for the files.")
    texts = [_as_text(block[key], key) for key in keys]
    codes = [
        pc.dictionary_encode(text, null_encoding="encode").indices.to_numpy() for text in texts
    ]
    order = np.lexsort(codes)
    changes = np.any([np.diff(code[order]) != 0 for code in codes], axis=0)
    starts = [0, *(np.flatnonzero(changes) + 1).tolist()]
    values = zip(*(text.take(order[starts]).to_pylist() for text in texts), strict=True)
    directories = ["/".join(map(_directory, keys, row)) for row in values]
    bounds = list(zip(directories, starts, [*starts[1:], len(block)], strict=True))
    return (block if len(starts) == 1 else blocks.take(block, order)), bounds


def group_blocks(keys: Sequence[str], stream: Iterable[Block]) -> Iterator[Piece]:
    for block in filter(len, stream):
        yield Piece(*grouped(block, keys))


@dataclass
class _Waiting:
    spans: list[Span] = field(default_factory=list)
    rows: int = 0
    size: float = 0


def gathered(
    spans: Iterable[Span], *, is_grouped: bool, rows: int | None, size: int | None, multiple: int
) -> Iterator[list[Span]]:
    """The input of each task: enough rows of one partition, in a multiple of `multiple`."""
    waiting: defaultdict[str, _Waiting] = defaultdict(_Waiting)
    for span in (span for span in spans if span.rows):
        for directory, start, stop in span.note if is_grouped else [("", 0, span.rows)]:
            held = waiting[directory]
            held.rows += stop - start
            held.size += span.nbytes * (stop - start) / span.rows
            if held.rows < (rows or 0) or held.size < (size or 0):
                held.spans.append(span.cut(start, stop))
                continue
            over = held.rows % multiple
            yield [*waiting.pop(directory).spans, span.cut(start, stop - over)]
            if over:
                waiting[directory] = _Waiting([span.cut(stop - over, stop)], over)
    yield from (held.spans for held in waiting.values())


def _as_text(column: Any, name: str) -> pa.Array:
    try:
        return columns.plain(column).cast(pa.large_string()).combine_chunks()
    except pa.ArrowException:
        raise ValueError(
            f"The column {name!r} holds {column.type}, which cannot be the name of a directory. "
            "Partition by text, numbers or dates."
        ) from None


def _directory(key: str, text: str | None) -> str:
    """Any text comes back from the name as it was, and none can lead out of the directory."""
    name = urllib.parse.quote(key, safe="")
    name = f"%2E{name[1:]}" if name.startswith(".") else name  # Readers pass over a hidden one.
    if text == HIVE_DEFAULT_PARTITION:
        return f"{name}=%5F{text[1:]}"
    return f"{name}={HIVE_DEFAULT_PARTITION if text is None else urllib.parse.quote(text, safe='')}"
