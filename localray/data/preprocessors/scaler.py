"""Preprocessors that shift and scale numbers. A missing value stays missing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from localray.data import blocks, columns
from localray.data.aggregate import AbsMax, AggregateFn, Max, Mean, Min, Std
from localray.data.blocks import Block
from localray.data.checks import check_count
from localray.data.preprocessors.base import ColumnPreprocessor

if TYPE_CHECKING:
    from localray.data.dataset import Dataset

_NEGLIGIBLE = 1e-12  # A spread that is this small beside its centre is only rounding.


class _Scaler(ColumnPreprocessor):
    def __init__(self, columns: Sequence[str], output_columns: Sequence[str] | None = None) -> None:
        super().__init__(columns, output_columns)

    def _aggregations(self, name: str) -> list[AggregateFn]:
        raise NotImplementedError

    def _centre_and_spread(self, name: str) -> tuple[Any, Any]:
        raise NotImplementedError

    def _fit(self, ds: Dataset) -> None:
        wanted = [each for name in self.columns for each in self._aggregations(name)]
        self.stats_ = ds.select_columns(self.columns).aggregate(*wanted)

    def _transform_column(self, name: str, column: pa.ChunkedArray) -> pa.Array:
        centre, spread = self._centre_and_spread(name)
        values = _floats(name, column)
        if centre is None or spread is None:  # The column had no values to learn from.
            return pa.nulls(len(column), pa.float64())
        centre, spread = float(centre), float(spread)
        scaled = (values - centre) / (spread if spread > _NEGLIGIBLE * abs(centre) else 1)
        return _like(column, scaled)


class StandardScaler(_Scaler):
    """Subtracts each column's mean, and divides by its standard deviation."""

    def _aggregations(self, name: str) -> list[AggregateFn]:
        return [Mean(name), Std(name, ddof=0)]

    def _centre_and_spread(self, name: str) -> tuple[Any, Any]:
        return self.stats_[f"mean({name})"], self.stats_[f"std({name})"]


class MinMaxScaler(_Scaler):
    """Maps each column's least value to 0, and its greatest to 1."""

    def _aggregations(self, name: str) -> list[AggregateFn]:
        return [Min(name), Max(name)]

    def _centre_and_spread(self, name: str) -> tuple[Any, Any]:
        least, greatest = self.stats_[f"min({name})"], self.stats_[f"max({name})"]
        return least, None if least is None else greatest - least


class MaxAbsScaler(_Scaler):
    """Divides each column by its greatest absolute value."""

    def _aggregations(self, name: str) -> list[AggregateFn]:
        return [AbsMax(name)]

    def _centre_and_spread(self, name: str) -> tuple[Any, Any]:
        return 0, self.stats_[f"abs_max({name})"]


class RobustScaler(_Scaler):
    """Subtracts each column's median, and divides by the distance between two quantiles.

    A quantile's rank is off by at most one part in `quantile_precision`.
    """

    DEFAULT_QUANTILE_PRECISION = 800

    def __init__(
        self,
        columns: Sequence[str],
        quantile_range: tuple[float, float] = (0.25, 0.75),
        output_columns: Sequence[str] | None = None,
        quantile_precision: int = DEFAULT_QUANTILE_PRECISION,
    ) -> None:
        super().__init__(columns, output_columns)
        check_count("quantile_precision", quantile_precision)
        if not 0 <= quantile_range[0] <= quantile_range[1] <= 1:
            raise ValueError(
                f"quantile_range must be two rising numbers from 0 to 1, but got {quantile_range}."
            )
        self.quantile_range = quantile_range
        self.quantile_precision = quantile_precision

    def _aggregations(self, name: str) -> list[AggregateFn]:
        low, high = self.quantile_range
        sketch = AggregateFn(
            init=lambda key: [],
            accumulate_block=partial(_sketch, name, self.quantile_precision),
            merge=list.__add__,
            finalize=partial(_quantiles, [low, 0.5, high]),
            name=name,
        )
        return [sketch]

    def _fit(self, ds: Dataset) -> None:
        super()._fit(ds)
        self.stats_ = {
            f"{label}({name})": value
            for name, values in self.stats_.items()
            for label, value in zip(
                ("low_quantile", "median", "high_quantile"), values, strict=True
            )
        }

    def _centre_and_spread(self, name: str) -> tuple[Any, Any]:
        low, high = self.stats_[f"low_quantile({name})"], self.stats_[f"high_quantile({name})"]
        if low is not None and low == high:
            return low, np.inf  # As in Ray, such a column becomes all zeros.
        return self.stats_[f"median({name})"], None if low is None else high - low


class Normalizer(ColumnPreprocessor):
    """Scales the values of each row, so that their "l1", "l2" or "max" norm is 1."""

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        norm: str = "l2",
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        if norm not in ("l1", "l2", "max"):
            raise ValueError(f"norm must be 'l1', 'l2' or 'max', but got {norm!r}.")
        self.norm = norm

    def _outputs(self, block: Block) -> dict[str, Any]:
        blocks.require(self.columns, block.column_names)
        values = [_floats(name, block[name]) for name in self.columns]
        order = {"l1": 1, "l2": 2, "max": np.inf}[self.norm]
        norms = np.linalg.norm(np.where(np.isnan(values), 0, values), order, axis=0)
        norms[norms == 0] = 1
        return {
            output: _like(block[name], each / norms)
            for name, output, each in zip(self.columns, self.output_columns, values, strict=True)
        }


def _floats(name: str, column: pa.ChunkedArray) -> NDArray[np.float64]:
    column = columns.plain(column)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    if column.type != pa.null() and not any(is_kind(column.type) for is_kind in kinds):
        raise TypeError(f"Only numbers can be scaled, but the column {name!r} holds {column.type}.")
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())


def _like(column: pa.ChunkedArray, values: NDArray[np.float64]) -> pa.Array:
    """The values, with the column's nulls, and as float32 if it was."""
    kind = np.float32 if column.type == pa.float32() else np.float64
    return pa.array(values.astype(kind), mask=column.is_null().to_numpy())


def _sketch(name: str, size: int, sketches: list[Any], block: Block) -> list[Any]:
    """Evenly spaced values of the sorted block, and how many rows each stands for."""
    values = _floats(name, block[name])
    values = np.sort(values[~np.isnan(values)])
    if not (count := min(size, len(values))):
        return sketches
    weight = len(values) / count
    return [*sketches, (values[((np.arange(count) + 0.5) * weight).astype(np.int64)], weight)]


def _quantiles(fractions: list[float], sketches: list[Any]) -> list[float | None]:
    if not sketches:
        return [None] * len(fractions)
    values = np.concatenate([points for points, _ in sketches])
    weights = np.concatenate([np.full(len(points), weight) for points, weight in sketches])
    order = np.argsort(values)
    ranks = np.cumsum(weights[order])
    places = np.searchsorted(ranks, np.array(fractions) * ranks[-1], side="right")
    return [float(value) for value in values[order[np.minimum(places, len(order) - 1)]]]
