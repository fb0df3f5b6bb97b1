"""What `Dataset.groupby` returns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from localray.data import blocks
from localray.data.aggregate import AggregateFn, Count, Max, Mean, Min, Std, Sum
from localray.data.compute import Compute, Concurrency, Strategy
from localray.data.methods.base import DatasetBase
from localray.data.relational.aggregate import Aggregate
from localray.data.relational.arguments import Columns, column_names, require
from localray.data.relational.map_groups import MapGroups
from localray.data.user_code import UserCode

D = TypeVar("D", bound=DatasetBase)


class GroupedData(Generic[D]):
    """The rows of a Dataset in groups of equal keys. Each method returns a new, lazy Dataset.

    `on` is a column, a list of them, or None for all but the keys. The results' columns have names
    such as "sum(price)". Null and NaN are left out, or without `ignore_nulls` give null.
    """

    def __init__(self, dataset: D, key: Columns, *, num_partitions: int | None) -> None:
        self._dataset = dataset
        self._keys = () if key is None else column_names("key", key, may_be_empty=True)
        self._num_partitions = num_partitions

    def aggregate(self, *aggs: AggregateFn) -> D:
        """A row for each group, with its keys and a column for each aggregation."""
        if not aggs and not self._keys:
            raise ValueError("aggregate() needs at least one aggregation, such as Count().")
        node = Aggregate.of(self._dataset._node, self._keys, aggs, self._num_partitions or 1)
        require(node.input, node.columns)
        return self._dataset._derive(node)

    def count(self) -> D:
        """The number of rows of each group, in the column "count()"."""
        return self.aggregate(Count())

    def sum(self, on: Columns = None, ignore_nulls: bool = True) -> D:
        """The sums of each group."""
        return self._each(on, partial(Sum, ignore_nulls=ignore_nulls))

    def min(self, on: Columns = None, ignore_nulls: bool = True) -> D:
        """The least values of each group."""
        return self._each(on, partial(Min, ignore_nulls=ignore_nulls))

    def max(self, on: Columns = None, ignore_nulls: bool = True) -> D:
        """The greatest values of each group."""
        return self._each(on, partial(Max, ignore_nulls=ignore_nulls))

    def mean(self, on: Columns = None, ignore_nulls: bool = True) -> D:
        """The means of each group."""
        return self._each(on, partial(Mean, ignore_nulls=ignore_nulls))

    def std(self, on: Columns = None, ddof: int = 1, ignore_nulls: bool = True) -> D:
        """The standard deviations of each group, whose divisor is the count less `ddof`."""
        return self._each(on, partial(Std, ddof=ddof, ignore_nulls=ignore_nulls))

    def map_groups(
        self,
        fn: Callable[..., Any],
        *,
        zero_copy_batch: bool = True,
        compute: Strategy | None = None,
        batch_format: str | None = "default",
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: dict[str, Any] | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        concurrency: Concurrency = None,
        **ray_remote_args: Any,
    ) -> D:
        """Replace each group with the batches that `fn` returns or yields for it.

        By default a group is a DataFrame, as in Ray. For many small groups "numpy" is several times
        faster. One group must fit in a worker's memory. The other options are `map_batches`'s.
        """
        blocks.check_format(batch_format)
        code = UserCode(fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs)
        options = {"num_cpus": num_cpus, "num_gpus": num_gpus, "memory": memory, **ray_remote_args}
        node = MapGroups(
            self._dataset._node,
            self._keys,
            self._num_partitions,
            code,
            Compute.of(fn, compute, concurrency, options),
            batch_format,
            writable=not zero_copy_batch,
        )
        return self._dataset._derive(node)

    def __repr__(self) -> str:
        return f"GroupedData(dataset={self._dataset}, key={list(self._keys)!r})"

    def _each(self, on: Columns, function: Callable[[str], AggregateFn]) -> D:
        return self.aggregate(*map(function, self._columns(on)))

    def _columns(self, on: Columns) -> Sequence[str]:
        if on is not None:
            return column_names("on", on)
        names = self._dataset._node.names()
        if names is None:
            with contextlib.closing(self._dataset._blocks()) as stream:
                names = next((block.column_names for block in stream if block.num_columns), [])
        return [name for name in names if name not in self._keys]
