"""Fills in missing values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from localray.data import columns
from localray.data.aggregate import Mean
from localray.data.blocks import Block
from localray.data.preprocessors.base import ColumnPreprocessor, with_nulls

if TYPE_CHECKING:
    from localray.data.dataset import Dataset

_STRATEGIES = ("mean", "most_frequent", "constant")


class SimpleImputer(ColumnPreprocessor):
    """Replaces null and NaN with the "mean", the "most_frequent" value or a "constant".

    Of equally frequent values it takes the least. A column that a batch lacks is added.
    """

    def __init__(
        self,
        columns: Sequence[str],
        strategy: str = "mean",
        fill_value: Any = None,
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        if strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {_STRATEGIES}, but got {strategy!r}.")
        if strategy == "constant" and fill_value is None:
            raise ValueError('`fill_value` must be set when using the "constant" strategy.')
        self.strategy = strategy
        self.fill_value = fill_value
        self._is_fittable = strategy != "constant"

    def _fit(self, ds: Dataset) -> None:
        if self.strategy == "mean":
            self.stats_ = ds.aggregate(*map(Mean, self.columns))
        else:
            self.stats_ = {f"most_frequent({name})": _mode(ds, name) for name in self.columns}

    def _outputs(self, block: Block) -> dict[str, Any]:
        for name in set(self.columns).difference(block.column_names):
            block = block.append_column(name, pa.nulls(block.num_rows))
        return super()._outputs(block)

    def _transform_column(self, name: str, column: pa.ChunkedArray) -> Any:
        value = self.stats_[f"{self.strategy}({name})"] if self._is_fittable else self.fill_value
        if value is None:
            raise ValueError(f"The column {name!r} had no values in fit(), so nothing can fill it.")
        known = with_nulls(column)
        if self.strategy == "mean":  # One type in all blocks, whether or not they have gaps.
            known = known if known.type == pa.float32() else known.cast(pa.float64(), safe=False)
            return known.fill_null(float(value))
        if columns.is_native(known) and known.type != pa.null():
            try:
                filler = pa.scalar(value, known.type)
                if filler.as_py() == value or pa.types.is_floating(known.type):
                    return known.fill_null(filler)
            except (pa.ArrowException, TypeError, OverflowError):
                pass  # The value is of another type than the column.
        return columns.from_values([value if v is None else v for v in columns.to_values(known)])


def _mode(ds: Dataset, name: str) -> Any:
    def known(block: Block) -> Block:
        return pa.table({"value": with_nulls(block[name]).drop_null()})

    values = ds.select_columns([name]).map_batches(known, batch_format="pyarrow")
    rows = values.groupby("value").count().sort(["count()", "value"], [True, False]).take(1)
    return rows[0]["value"] if rows else None
