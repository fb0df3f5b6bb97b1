"""The Dataset: a source and the steps to apply to it, which run when rows are asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import localray
from localray.data import batching, blocks, exchange, execution, steps
from localray.data.blocks import Block, Row
from localray.data.checks import check_count, check_optional_count, outside, refuse
from localray.data.compute import Compute, Concurrency, Strategy
from localray.data.sources import Reader, Span, Stored
from localray.data.steps import Step, UserCode


class Dataset:
    """Rows in order, computed anew for each use unless `materialize` has kept them.

    >>> range(100).filter(lambda row: row["id"] % 2).take(2)
    [{'id': 1}, {'id': 3}]
    """

    __module__ = "localray.data"

    def __init__(self, source: Stored | Reader, chain: tuple[Step, ...] = ()) -> None:
        self._source = source
        self._steps = chain

    # Steps

    def map(
        self,
        fn: Callable[..., Any],
        *,
        compute: Strategy | None = None,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: dict[str, Any] | None = None,
        concurrency: Concurrency = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Replace each row with the dict that `fn` returns for it.

        A function runs as tasks, and a callable class on a pool of actors. `ray_remote_args` are
        their options, such as `num_gpus`.
        """
        code = UserCode(fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs)
        where = _compute("map", fn, compute, concurrency, ray_remote_args)
        return self._then(Step("map", code, where, steps.map_rows))

    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        batch_size: int | None = None,
        compute: Strategy | None = None,
        batch_format: str | None = "default",
        zero_copy_batch: bool = True,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: dict[str, Any] | None = None,
        concurrency: Concurrency = None,
        udf_modifying_row_count: bool = True,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Replace each batch with what `fn` returns or yields for it. Otherwise as `map`.

        A batch is a dict of NumPy arrays, which are read-only unless `zero_copy_batch` is false.
        Without a `batch_size` it is a whole block.
        """
        if isinstance(batch_size, str) and batch_size == "auto":
            raise ValueError(outside("batch_size='auto'"))
        check_optional_count("batch_size", batch_size)
        blocks.check_format(batch_format)
        code = UserCode(fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs)
        where = _compute("map_batches", fn, compute, concurrency, ray_remote_args)
        if batch_size is None and "GPU" in where.needs:
            raise ValueError(
                "You must provide `batch_size` to `map_batches` when requesting GPUs, since a "
                "whole block may not fit in a GPU's memory."
            )
        apply = partial(
            steps.map_batches, size=batch_size, format=batch_format, writable=not zero_copy_batch
        )
        return self._then(Step("map_batches", code, where, apply, batch_size))

    def filter(
        self,
        fn: Callable[..., Any] | None = None,
        expr: None = None,
        *,
        compute: Strategy | None = None,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: dict[str, Any] | None = None,
        concurrency: Concurrency = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Keep the rows for which `fn` is true. Otherwise as `map`."""
        refuse("filter", expr=expr)
        code = UserCode(fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs)
        where = _compute("filter", fn, compute, concurrency, ray_remote_args)
        return self._then(Step("filter", code, where, steps.filter_rows))

    # Results

    def take(self, limit: int = 20) -> list[Row]:
        """The first rows. The work that is still under way then is cancelled."""
        check_count("limit", limit, at_least=0)
        return [row for block in self._first(limit) for row in blocks.to_rows(block)]

    def take_all(self, limit: int | None = None) -> list[Row]:
        """All rows. More than `limit` are an error."""
        return [row for block in self._all(limit) for row in blocks.to_rows(block)]

    def to_pandas(self, limit: int | None = None) -> Any:
        """All rows as one DataFrame. More than `limit` are an error."""
        return blocks.to_frame(blocks.concatenate(self._all(limit)))

    def to_pandas_refs(self) -> list[localray.ObjectRef[Any]]:
        """The ref of a DataFrame for each block."""
        return exchange.frames_of(self._spans())

    def count(self) -> int:
        """The number of rows. Any steps are run to find it."""
        if not self._steps and self._source.rows is not None:
            return self._source.rows
        return sum(span.rows for span in self._spans())

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
    ) -> Iterable[Any]:
        """The rows in batches, computed as they are needed. Each loop over it is a new pass."""
        check_count("prefetch_batches", prefetch_batches, at_least=0)
        check_optional_count("batch_size", batch_size)
        check_optional_count("local_shuffle_buffer_size", local_shuffle_buffer_size)
        check_optional_count("local_shuffle_seed", local_shuffle_seed, at_least=0)
        blocks.check_format(batch_format)
        if local_shuffle_buffer_size and batch_size is None:
            raise ValueError("local_shuffle_buffer_size needs a batch_size.")

        def one_pass() -> Iterator[Any]:
            with contextlib.closing(self._spans()) as spans:
                stream: Iterator[Block] = (span.fetch() for span in spans)
                if size := local_shuffle_buffer_size:
                    stream = batching.shuffled(stream, size, local_shuffle_seed)
                for batch in batching.batches(stream, batch_size):
                    if not drop_last or len(batch) >= (batch_size or 0):
                        yield blocks.to_batch(batch, batch_format)

        return _Passes(one_pass)

    def materialize(self) -> Dataset:
        """Run the steps now, and return a Dataset of the results, which the object store holds."""
        return Dataset(Stored("materialized", tuple(self._spans())))

    def __repr__(self) -> str:
        return f"Dataset({'.'.join([self._source.name, *map(str, self._steps)])})"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(f"'Dataset' object has no attribute {name!r}")
            raise AttributeError(outside(f"Dataset.{name}"))

    def _then(self, step: Step) -> Dataset:
        return Dataset(self._source, (*self._steps, step))

    def _spans(self) -> Generator[Span, None, None]:
        return execution.execute(self._source, self._steps)

    def _first(self, rows: int) -> Iterator[Block]:
        with contextlib.closing(self._spans()) as spans:
            while rows and (span := next(spans, None)):
                yield span.cut(0, min(rows, span.rows)).fetch()
                rows -= min(rows, span.rows)

    def _all(self, limit: int | None) -> Iterator[Block]:
        check_optional_count("limit", limit, at_least=0)
        rows = 0
        with contextlib.closing(self._spans()) as spans:
            for span in spans:
                rows += span.rows
                if limit is not None and rows > limit:
                    raise ValueError(
                        f"The dataset has more than the given limit of {limit} rows. Raise the "
                        "limit, or use take() or iter_batches()."
                    )
                yield span.fetch()


@dataclass(frozen=True)
class _Passes:
    start: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start()


def _compute(
    method: str, fn: object, strategy: object, concurrency: Concurrency, options: dict[str, Any]
) -> Compute:
    refuse(
        method,
        fallback_strategy=options.pop("fallback_strategy", None),
        ray_remote_args_fn=options.pop("ray_remote_args_fn", None),
    )
    return Compute.of(fn, strategy, concurrency, options)
