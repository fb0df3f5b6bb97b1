"""What a user's function does to the blocks of a task. Stored experiments hold these names."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from localray.data import blocks, task
from localray.data.batching import batches, reblocked
from localray.data.blocks import Block, Row
from localray.data.compute import Compute
from localray.data.user_code import Function
from localray.data.user_code import UserCode as UserCode

_MOST_ROWS, _ROWS_BYTES = 2048, 2**21  # Of the results that exist as dicts at one time.
_ROWS_PER_LOOK = 64


@dataclass(frozen=True)
class Step:
    method: str
    code: UserCode
    compute: Compute
    apply: Callable[[Function, Iterator[Block]], Iterable[Block]]
    batch_size: int | None = None
    keeps_rows: bool = False  # Whether each row gives exactly one.
    hides_dictionaries: bool = False  # Whether the function cannot tell them from plain text.

    def __str__(self) -> str:
        return f"{self.method}({self.code.name})"


def map_rows(function: Function, inputs: Iterator[Block]) -> Iterator[Block]:
    source = _RowSource(inputs)
    if task.tolerates("row"):
        rows = _surviving(function, source, lambda result: [_as_row(result, "map")])
        return _built(itertools.chain.from_iterable(rows), source)
    return _built(function.results(source), source)


def flat_map_rows(function: Function, inputs: Iterator[Block]) -> Iterator[Block]:
    def checked(result: Any) -> Iterable[Any]:
        if isinstance(result, Mapping) or not isinstance(result, Iterable):
            raise ValueError(
                "A function for flat_map() must return a list of dicts or yield them, but "
                f"returned {result!r:.80}."
            )
        return result

    source = _RowSource(inputs)
    results: Iterator[Iterable[Any]]
    if task.tolerates("row"):
        results = _surviving(
            function, source, lambda result: [_as_row(row, "flat_map") for row in checked(result)]
        )
    else:
        results = map(checked, function.results(source))
    return _built(itertools.chain.from_iterable(results), source, "flat_map")


def filter_rows(function: Function, inputs: Iterator[Block]) -> Iterator[Block]:
    is_tolerant = task.tolerates("row")
    for block in inputs:
        rows = _RowSource([block])
        verdicts = _surviving(function, rows, bool) if is_tolerant else function.results(rows)
        mask = np.fromiter(map(bool, verdicts), bool, len(block))
        yield blocks.filter(block, pa.array(mask))


def map_batches(
    function: Function,
    inputs: Iterator[Block],
    *,
    size: int | None,
    format: str | None,
    writable: bool,
) -> Iterator[Block]:
    given: deque[Block] = deque()  # An async function takes several before it answers.

    def converted(block: Block) -> Any:
        given.append(block)
        return blocks.to_batch(block, format, writable=writable)

    def retried(block: Block, error: Exception) -> Iterator[Block]:
        """Halve a batch that has failed until the rows that are to blame stand alone."""
        if len(block) == 1:
            task.skip("row", function.name, error, blocks.to_rows(block)[0])
            return
        for half in block.slice(0, len(block) // 2), blocks.part(block, len(block) // 2):
            batch = blocks.to_batch(half, format, writable=writable)
            try:
                made = list(results_of(function(batch), half))
            except Exception as half_error:
                yield from retried(half, half_error)
            else:
                yield from made

    def results() -> Iterator[Block]:
        is_tolerant = task.tolerates("row")
        for _, result in function.attempts(map(converted, batches(inputs, size))):
            block = given.popleft()
            if not is_tolerant:
                with _explaining_read_only(writable):
                    yield from results_of(result(), block)
                continue
            try:
                made = list(results_of(result(), block))
            except Exception as error:
                yield from retried(block, error)
            else:
                yield from made

    return reblocked(results())


def add_column(
    function: Function, inputs: Iterator[Block], *, name: str, format: str | None
) -> Iterator[Block]:
    for block in filter(len, inputs):
        values = function(blocks.to_batch(block, format))
        if blocks.is_frame(values) and values.shape[1] == 1:
            values = values.iloc[:, 0]
        if format == "pandas":  # As in an assignment, a Series is aligned and a scalar repeated.
            frame = blocks.to_frame(block.select([]))
            frame[name] = values
            values = frame[name]
        column = blocks.column_of(name, values)
        if len(column) != len(block):
            raise ValueError(
                f"The function for the column {name!r} gave {len(column)} values for a batch of "
                f"{len(block)} rows."
            )
        yield blocks.with_column(block, name, column)


def results_of(result: Any, given: Block | None = None) -> Iterator[Block]:
    """The blocks that a function has returned or yields, for the rows of `given`."""
    for batch in result if isinstance(result, Iterator) else [result]:
        yield blocks.from_batch(batch, given)


class _RowSource:
    """The rows of some blocks. It remembers their schema, so that results can keep its types."""

    def __init__(self, inputs: Iterable[Block]) -> None:
        self._inputs = inputs
        self.schema: pa.Schema | None = None

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(self._runs())

    def _runs(self) -> Iterator[list[Row]]:
        for block in self._inputs:
            self.schema = block.schema
            yield from blocks.runs_of_rows(block)


def _built(rows: Iterator[Any], source: _RowSource, method: str = "map") -> Iterator[Block]:
    def next_run(count: int) -> list[Row]:
        """It ends early if the rows turn out larger than those before."""
        run: list[Row] = []
        # A row is copied, since the function may return the same dict each time.
        while more := [
            row.copy() if type(row) is dict else _as_row(row, method)
            for row in itertools.islice(rows, min(_ROWS_PER_LOOK, count - len(run)))
        ]:
            run += more
            if blocks.weight_of(run[-1]) * len(more) > _ROWS_BYTES:
                break
        return run

    def runs() -> Iterator[Block]:
        count = 1  # Nothing says yet how large a row is.
        while run := next_run(count):
            yield (block := blocks.from_rows(run, source.schema))
            fitting = len(run) * _ROWS_BYTES // max(1, block.get_total_buffer_size())
            count = max(1, min(fitting, 64 * count, _MOST_ROWS))

    return reblocked(runs())


def _as_row(result: Any, method: str) -> Row:
    if not isinstance(result, Mapping):
        raise ValueError(
            f"A function for {method}() must return a dict for each row, but gave {result!r:.80}. "
            "For one column, return {'name': value}."
        )
    return dict(result)


def _surviving(
    function: Function, rows: Iterable[Row], finish: Callable[[Any], Any]
) -> Iterator[Any]:
    """`finish` of each row's result, or an empty tuple for a row that is skipped."""
    for row, result in function.attempts(rows):
        try:
            finished = finish(result())
        except Exception as error:
            task.skip("row", function.name, error, row)
            finished = ()
        yield finished


@contextlib.contextmanager
def _explaining_read_only(writable: bool) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if writable or "read-only" not in str(error):
            raise
        raise ValueError(
            "The function wrote to its batch, which shares memory that cannot be changed. Pass "
            "zero_copy_batch=False to map_batches(), or copy the array first."
        ) from error
