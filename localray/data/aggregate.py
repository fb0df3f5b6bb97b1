"""Aggregations, for `Dataset.aggregate` and `GroupedData.aggregate`.

The methods of the built-in ones say what they compute for one group, and serve their subclasses.
A Dataset runs the classes themselves on all groups of a block at once.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from functools import reduce
from typing import Any, Generic, TypeVar

import numpy as np

from localray.data import blocks, columns
from localray.data.blocks import Block
from localray.data.checks import check_count

AccumulatorType = TypeVar("AccumulatorType")
AggOutputType = TypeVar("AggOutputType")

__all__ = [
    "AbsMax",
    "AggregateFn",
    "AggregateFnV2",
    "AsList",
    "Count",
    "CountDistinct",
    "Max",
    "Mean",
    "Min",
    "Quantile",
    "Std",
    "Sum",
    "Unique",
]


class AggregateFn:
    """An aggregation made of functions.

    `init(key)` makes a group's accumulator, and `accumulate_row` or `accumulate_block` adds rows to
    it. `merge` joins two accumulators, and `finalize` turns the last one into the result.
    """

    def __init__(
        self,
        init: Callable[[Any], Any],
        merge: Callable[[Any, Any], Any],
        name: str,
        accumulate_row: Callable[[Any, dict[str, Any]], Any] | None = None,
        accumulate_block: Callable[[Any, Block], Any] | None = None,
        finalize: Callable[[Any], Any] | None = None,
    ) -> None:
        if (accumulate_row is None) == (accumulate_block is None):
            raise ValueError("Exactly one of accumulate_row or accumulate_block must be provided.")
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, but got {name!r}.")

        def by_rows(accumulator: Any, block: Block) -> Any:
            assert accumulate_row
            return reduce(accumulate_row, blocks.to_rows(block), accumulator)

        self.name = name
        self.init = init
        self.merge = merge
        self.accumulate_block = accumulate_block or by_rows
        self.finalize = finalize or (lambda accumulator: accumulator)


class AggregateFnV2(AggregateFn, abc.ABC, Generic[AccumulatorType, AggOutputType]):
    """The base of aggregations. A subclass defines `aggregate_block` and `combine`.

    If a block's result is None, `ignore_nulls` leaves it out. Otherwise the whole result is None.
    """

    def __init__(
        self,
        name: str,
        zero_factory: Callable[[], AccumulatorType],
        *,
        on: str | None,
        ignore_nulls: bool,
    ) -> None:
        if not name:
            raise ValueError(f"An aggregation needs a name, but got {name!r}.")
        self._target_col_name = on
        self._ignore_nulls = ignore_nulls
        finalize = self.finalize  # The base class hides the method behind an attribute.
        super().__init__(
            init=lambda key: None if ignore_nulls else zero_factory(),
            merge=self._merge,
            name=name,
            accumulate_block=lambda state, block: self._merge(state, self.aggregate_block(block)),
            finalize=lambda state: None if state is None else finalize(state),
        )

    @abc.abstractmethod
    def aggregate_block(self, block: Block) -> AccumulatorType | None:
        """The accumulator for an Arrow table, which holds some rows of one group."""

    @abc.abstractmethod
    def combine(
        self, current_accumulator: AccumulatorType, new: AccumulatorType
    ) -> AccumulatorType:
        """The accumulator for the rows of both."""

    def finalize(self, accumulator: Any) -> Any:
        """The result for a group's last accumulator, which by default is that itself."""
        return accumulator

    def get_target_column(self) -> str | None:
        """The column that is aggregated."""
        return self._target_col_name

    def get_agg_name(self) -> str:
        """The name without its column, such as "sum"."""
        return self.name.partition("(")[0]

    def _merge(self, one: Any, other: Any) -> Any:
        if one is not None and other is not None:
            return self.combine(one, other)
        return (other if one is None else one) if self._ignore_nulls else None


class _BuiltIn(AggregateFnV2[Any, Any]):
    def __init__(
        self,
        kind: str,
        zero_factory: Callable[[], Any],
        on: str | None,
        ignore_nulls: bool,
        alias_name: str | None,
    ) -> None:
        if not isinstance(on, str) and (on is not None or kind != "count"):
            raise ValueError(f"{type(self).__name__} needs the name of one column, but got {on!r}.")
        name = alias_name or f"{kind}({on or ''})"
        super().__init__(name, zero_factory, on=on, ignore_nulls=ignore_nulls)

    def _values(self, block: Block) -> list[Any]:
        values = columns.to_values(block[self._target_col_name])
        return [value for value in values if value is not None] if self._ignore_nulls else values

    def _numbers(self, block: Block) -> list[Any]:
        """The values without None and NaN, or none at all if those are not to be ignored."""
        known = [value for value in self._values(block) if value is not None and value == value]
        return known if self._ignore_nulls or len(known) == len(block) else []


def _highest() -> float:
    return math.inf


def _lowest() -> float:
    return -math.inf


class Count(_BuiltIn):
    """The number of rows, or with `ignore_nulls` of those that have a value in `on`."""

    def __init__(
        self, on: str | None = None, ignore_nulls: bool = False, alias_name: str | None = None
    ) -> None:
        super().__init__("count", int, on, ignore_nulls, alias_name)

    def aggregate_block(self, block: Block) -> Any:
        """The count."""
        return len(block if self._target_col_name is None else self._values(block))

    def combine(self, current_accumulator: Any, new: Any) -> Any:
        """The sum of the counts."""
        return current_accumulator + new


class Sum(_BuiltIn):
    """The sum. That of integers is exact, however large it is."""

    def __init__(
        self, on: str | None = None, ignore_nulls: bool = True, alias_name: str | None = None
    ) -> None:
        super().__init__("sum", int, on, ignore_nulls, alias_name)

    def aggregate_block(self, block: Block) -> Any:
        """The sum."""
        return sum(numbers) if (numbers := self._numbers(block)) else None

    def combine(self, current_accumulator: Any, new: Any) -> Any:
        """The sum of the sums."""
        return current_accumulator + new


class Min(_BuiltIn):
    """The least value. `zero_factory` has no effect."""

    def __init__(
        self,
        on: str | None = None,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
        zero_factory: Callable[[], Any] = _highest,
    ) -> None:
        super().__init__("min", zero_factory, on, ignore_nulls, alias_name)

    def aggregate_block(self, block: Block) -> Any:
        """The least value."""
        return min(self._numbers(block), default=None)

    def combine(self, current_accumulator: Any, new: Any) -> Any:
        """The lesser of the two."""
        return min(current_accumulator, new)


class Max(_BuiltIn):
    """The greatest value. `zero_factory` has no effect."""

    def __init__(
        self,
        on: str | None = None,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
        zero_factory: Callable[[], Any] = _lowest,
    ) -> None:
        super().__init__("max", zero_factory, on, ignore_nulls, alias_name)

    def aggregate_block(self, block: Block) -> Any:
        """The greatest value."""
        return max(self._numbers(block), default=None)

    def combine(self, current_accumulator: Any, new: Any) -> Any:
        """The greater of the two."""
        return max(current_accumulator, new)


class AbsMax(_BuiltIn):
    """The greatest absolute value. `zero_factory` has no effect."""

    def __init__(
        self,
        on: str | None = None,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
        zero_factory: Callable[[], Any] = int,
    ) -> None:
        super().__init__("abs_max", zero_factory, on, ignore_nulls, alias_name)

    def aggregate_block(self, block: Block) -> Any:
        """The greatest absolute value."""
        return max(map(abs, self._numbers(block)), default=None)

    def combine(self, current_accumulator: Any, new: Any) -> Any:
        """The greater of the two."""
        return max(current_accumulator, new)


class Mean(_BuiltIn):
    """The arithmetic mean."""

    def __init__(
        self, on: str | None = None, ignore_nulls: bool = True, alias_name: str | None = None
    ) -> None:
        super().__init__("mean", lambda: [0, 0], on, ignore_nulls, alias_name)

    def aggregate_block(self, block: Block) -> Any:
        """The sum and the count."""
        return [sum(numbers), len(numbers)] if (numbers := self._numbers(block)) else None

    def combine(self, current_accumulator: Any, new: Any) -> Any:
        """The sums of both."""
        return [one + other for one, other in zip(current_accumulator, new, strict=True)]

    def finalize(self, accumulator: Any) -> Any:
        """The sum divided by the count."""
        total, count = accumulator
        return total / count if count else None


class Std(_BuiltIn):
    """The standard deviation, whose divisor is the count less `ddof`."""

    def __init__(
        self,
        on: str | None = None,
        ddof: int = 1,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
    ) -> None:
        check_count("ddof", ddof, at_least=0)
        self._ddof = ddof
        super().__init__("std", lambda: [0, 0, 0], on, ignore_nulls, alias_name)

    def aggregate_block(self, block: Block) -> Any:
        """The sum of the squared deviations, the mean and the count."""
        numbers = np.array(self._numbers(block), float)
        return (
            [numbers.var() * len(numbers), numbers.mean(), len(numbers)] if len(numbers) else None
        )

    def combine(self, current_accumulator: Any, new: Any) -> Any:
        """The same for the rows of both."""
        (squares, mean, count), (new_squares, new_mean, new_count) = current_accumulator, new
        share, shift = new_count / (count + new_count or 1), new_mean - mean
        squares += new_squares + shift**2 * count * share
        return [squares, mean + shift * share, count + new_count]

    def finalize(self, accumulator: Any) -> Any:
        """The deviation, or NaN for too few values."""
        squares, _, count = accumulator
        return math.sqrt(squares / (count - self._ddof)) if count > self._ddof else math.nan


class Quantile(_BuiltIn):
    """The exact quantile `q`, interpolated linearly. One group's values must fit in memory."""

    def __init__(
        self,
        on: str | None = None,
        q: float = 0.5,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
    ) -> None:
        if not 0 <= q <= 1:
            raise ValueError(f"q must be between 0 and 1, but got {q!r}.")
        self._q = q
        super().__init__("quantile", list, on, ignore_nulls, alias_name)

    def aggregate_block(self, block: Block) -> Any:
        """The values."""
        return self._numbers(block) or None

    def combine(self, current_accumulator: Any, new: Any) -> Any:
        """The values of both."""
        return [*current_accumulator, *new]

    def finalize(self, accumulator: Any) -> Any:
        """The quantile."""
        return float(np.quantile(np.array(accumulator, float), self._q)) if accumulator else None


class AsList(_BuiltIn):
    """All values as a list, in the order of their rows."""

    def __init__(self, on: str, alias_name: str | None = None, ignore_nulls: bool = False) -> None:
        super().__init__("list", list, on, ignore_nulls, alias_name)

    def aggregate_block(self, block: Block) -> Any:
        """The values."""
        return self._values(block)

    def combine(self, current_accumulator: Any, new: Any) -> Any:
        """The values of both."""
        return [*current_accumulator, *new]


class Unique(_BuiltIn):
    """The distinct values as a list. `encode_lists` takes the elements of lists as the values."""

    def __init__(
        self,
        on: str | None = None,
        ignore_nulls: bool = False,
        alias_name: str | None = None,
        encode_lists: bool | None = None,
    ) -> None:
        self._encode_lists = bool(encode_lists)
        super().__init__("unique", list, on, ignore_nulls, alias_name)

    def aggregate_block(self, block: Block) -> Any:
        """The distinct values, with lists as tuples."""
        values = self._values(block)
        if self._encode_lists:
            values = [each for v in values for each in (v if isinstance(v, list) else [v])]
        return self.combine([], [tuple(v) if isinstance(v, list) else v for v in values])

    def combine(self, current_accumulator: Any, new: Any) -> Any:
        """The distinct values of both."""
        return list(dict.fromkeys([*current_accumulator, *new]))


class CountDistinct(Unique):
    """The number of distinct values."""

    def __init__(self, on: str, ignore_nulls: bool = True, alias_name: str | None = None) -> None:
        super().__init__(on, ignore_nulls, alias_name or f"count_distinct({on})")

    def finalize(self, accumulator: Any) -> Any:
        """The number of the values."""
        return len(accumulator)
