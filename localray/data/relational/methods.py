"""The methods of a Dataset that sort, group, join and shuffle."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

from localray.data import blocks, columns
from localray.data.aggregate import AggregateFn
from localray.data.checks import check_optional_count
from localray.data.compute import Compute
from localray.data.expressions import ColumnExpr, Expr
from localray.data.expressions.tree import OperatorExpr
from localray.data.grouped_data import GroupedData
from localray.data.methods.base import DatasetBase
from localray.data.relational.arguments import Columns, column_names, require
from localray.data.relational.join import Join
from localray.data.relational.kernels.matching import JOIN_TYPES, JoinSpec
from localray.data.relational.repartition import (
    RandomShuffle,
    Rebatch,
    Repartition,
    RepartitionByKeys,
    Zip,
)
from localray.data.relational.sort import Order, Sort
from localray.data.seeds import RandomSeedConfig, Seeds

if TYPE_CHECKING:
    from typing_extensions import Self


class RelationalMethods(DatasetBase):
    def sort(
        self,
        key: str | Sequence[str],
        descending: bool | Sequence[bool] = False,
        boundaries: Sequence[int | float] | None = None,
    ) -> Self:
        """The rows in the order of one or more columns. NaN and then null come last.

        Rows with equal keys keep their order. `boundaries` are values of the first key at which a
        new block starts.
        """
        keys = column_names("key", key)
        directions = (
            descending if isinstance(descending, list | tuple) else [descending] * len(keys)
        )
        if len(directions) != len(keys) or any(each not in (False, True) for each in directions):
            raise ValueError(
                f"descending must be a bool, or a list with one for each of the {len(keys)} keys, "
                f"but got {descending!r}."
            )
        limits = () if boundaries is None else tuple(boundaries)
        if not all(isinstance(limit, Number) for limit in limits):
            raise ValueError(f"boundaries must be a list of numbers, but got {boundaries!r}.")
        require(self._node, keys)
        return self._derive(Sort(self._node, Order(keys, tuple(map(bool, directions))), limits))

    def random_shuffle(
        self,
        *,
        seed: int | RandomSeedConfig | None = None,
        num_blocks: int | None = None,
        **ray_remote_args: Any,
    ) -> Self:
        """The rows in a random order, which without a `seed` is another in each pass."""
        if num_blocks is not None:
            raise ValueError("random_shuffle() takes no num_blocks. Call repartition() after it.")
        return self._derive(RandomShuffle(self._node, Seeds(seed), _compute(ray_remote_args)))

    def repartition(
        self,
        num_blocks: int | None = None,
        target_num_rows_per_block: int | None = None,
        *,
        strict: bool = False,
        shuffle: bool = False,
        keys: Sequence[str] | None = None,
        sort: bool = False,
    ) -> Self:
        """The rows in exactly `num_blocks` blocks, or in blocks of so many rows but for the last.

        The order is kept, unless `shuffle` gives each block a part of every block before, or `keys`
        put equal keys in one block, which `sort` then orders. `strict` has no effect, since the
        blocks always have the exact size.
        """
        check_optional_count("num_blocks", num_blocks)
        check_optional_count("target_num_rows_per_block", target_num_rows_per_block)
        if (num_blocks is None) == (target_num_rows_per_block is None):
            raise ValueError(
                "Set either `num_blocks` or `target_num_rows_per_block`, but not both."
            )
        if sort and not keys:
            raise ValueError("sort=True orders each block by `keys`, so it needs those.")
        if num_blocks is None:
            if shuffle or keys:
                raise ValueError(
                    "`shuffle` and `keys` need `num_blocks`, and not a number of rows."
                )
            assert target_num_rows_per_block
            return self._derive(Rebatch(self._node, target_num_rows_per_block))
        if not keys:
            return self._derive(Repartition(self._node, num_blocks, shuffle))
        names = column_names("keys", keys)
        require(self._node, names)
        return self._derive(RepartitionByKeys(self._node, num_blocks, names, sort))

    def groupby(self, key: Columns, num_partitions: int | None = None) -> GroupedData[Self]:
        """The rows in groups of equal keys, or in one group if `key` is None.

        The groups are spread over `num_partitions` tasks, or over more if those would be too large.

        >>> ds.groupby("city").mean("price").take_all()
        [{'city': 'Bern', 'mean(price)': 4.5}, {'city': 'Oslo', 'mean(price)': 6.0}]
        """
        check_optional_count("num_partitions", num_partitions)
        grouped = GroupedData(self, key, num_partitions=num_partitions)
        require(self._node, grouped._keys)
        return grouped

    def join(
        self,
        ds: DatasetBase,
        join_type: str,
        num_partitions: int | None = None,
        on: Sequence[str] = ("id",),
        right_on: Sequence[str] | None = None,
        left_suffix: str | None = None,
        right_suffix: str | None = None,
        *,
        condition: Expr | None = None,
        partition_size_hint: int | None = None,
        aggregator_ray_remote_args: dict[str, Any] | None = None,
        validate_schemas: bool = False,
    ) -> Self:
        """The rows of both Datasets, matched by their keys. A null key matches nothing.

        `join_type` is "inner", "left_outer", "right_outer", "full_outer", "left_semi",
        "right_semi", "left_anti" or "right_anti". `condition` adds equalities between a column of
        each side. The suffixes tell apart other columns that both sides have.

        A small side is sent to every task. Otherwise both are cut into `num_partitions`, or into
        more if those would be too large. `partition_size_hint` and `validate_schemas` have no
        effect, since the keys are always checked.
        """
        _check_dataset("join", ds)
        kind = getattr(join_type, "value", join_type)
        if kind not in JOIN_TYPES:
            raise ValueError(f"join_type must be one of {JOIN_TYPES}, but got {join_type!r}.")
        check_optional_count("num_partitions", num_partitions)
        left_keys = column_names("on", on)
        right_keys = left_keys if right_on is None else column_names("right_on", right_on)
        if len(left_keys) != len(right_keys):
            raise ValueError(f"on and right_on must be equally long, but are {on} and {right_on}.")
        require(self._node, left_keys)
        require(ds._node, right_keys)
        spec = JoinSpec(
            kind, (left_keys, right_keys), (left_suffix, right_suffix), _equal_pairs(condition)
        )
        compute = _compute(aggregator_ray_remote_args)
        node = Join(self._node, ds._node, spec, num_partitions or 1, compute)
        node.names()  # It raises for columns that clash, if the plan knows them.
        return self._derive(node)

    def zip(self, *other: DatasetBase) -> Self:
        """All these Datasets side by side. A repeated name gets "_1", "_2" and so on."""
        for each in other:
            _check_dataset("zip", each)
        return self._derive(Zip((self._node, *(each._node for each in other))))

    def unique(self, column: str, ignore_nulls: bool = False) -> list[Any]:
        """The distinct values of a column."""
        (name,) = column_names("column", [column] if isinstance(column, str) else column)
        distinct = self.groupby(name).aggregate()
        values = (
            value
            for block in self._blocks(distinct._node)
            if len(block)
            for value in columns.to_values(block[name])
        )
        return [value for value in values if value is not None or not ignore_nulls]

    def aggregate(self, *aggs: AggregateFn) -> dict[str, Any]:
        """The result of each aggregation over all rows, by its name, in one pass.

        >>> ds.aggregate(Count(), Max("price"))
        {'count()': 3, 'max(price)': 6.0}
        """
        return self._only_row(self.groupby(None).aggregate(*aggs))

    def sum(self, on: Columns = None, ignore_nulls: bool = True) -> Any:
        """The sum of one column, or a dict such as {"sum(a)": 1, "sum(b)": 2} for several or all.

        Null and NaN are left out, or else make the result None if not `ignore_nulls`. The result
        for no values is None.
        """
        return self._statistic("sum", on, ignore_nulls=ignore_nulls)

    def min(self, on: Columns = None, ignore_nulls: bool = True) -> Any:
        """The least value. Otherwise as `sum`."""
        return self._statistic("min", on, ignore_nulls=ignore_nulls)

    def max(self, on: Columns = None, ignore_nulls: bool = True) -> Any:
        """The greatest value. Otherwise as `sum`."""
        return self._statistic("max", on, ignore_nulls=ignore_nulls)

    def mean(self, on: Columns = None, ignore_nulls: bool = True) -> Any:
        """The arithmetic mean. Otherwise as `sum`."""
        return self._statistic("mean", on, ignore_nulls=ignore_nulls)

    def std(self, on: Columns = None, ddof: int = 1, ignore_nulls: bool = True) -> Any:
        """The standard deviation, whose divisor is the count less `ddof`. Otherwise as `sum`."""
        return self._statistic("std", on, ddof=ddof, ignore_nulls=ignore_nulls)

    def _statistic(self, method: str, on: Columns, **options: Any) -> Any:
        everything = self.groupby(None)
        if not (names := everything._columns(on)):
            return None
        row = self._only_row(getattr(everything, method)(names, **options))
        return row if len(row) > 1 else row.popitem()[1]

    def _only_row(self, result: DatasetBase) -> dict[str, Any]:
        (row,) = (row for block in self._blocks(result._node) for row in blocks.to_rows(block))
        return row


def _check_dataset(method: str, value: object) -> None:
    if not isinstance(value, DatasetBase):
        raise TypeError(f"{method}() takes a Dataset, but got {type(value).__name__}.")


def _compute(options: dict[str, Any] | None) -> Compute | None:
    return Compute.of(_compute, None, None, options) if options else None


def _equal_pairs(condition: Expr | None) -> tuple[tuple[str, str], ...]:
    if condition is None:
        return ()
    pairs = []
    for part in condition._conjuncts() if isinstance(condition, Expr) else [condition]:
        match part:
            case OperatorExpr("==", (ColumnExpr(one), ColumnExpr(other))):
                pairs.append((one, other))
            case _:
                raise ValueError(
                    "A join's condition can only say that columns are equal, as in "
                    f"col('a') == col('b'), but has {part!r}. Apply filter() after the join."
                )
    return tuple(pairs)
