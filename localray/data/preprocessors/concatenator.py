"""Many columns as one vector for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from localray.data import blocks, columns
from localray.data.blocks import Block
from localray.data.preprocessors.base import ColumnPreprocessor


class Concatenator(ColumnPreprocessor):
    """Replaces `columns` with one tensor column, in their order.

    `flatten` joins columns that hold vectors end to end. A column that is missing is left out,
    unless `raise_if_missing`.
    """

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        output_column_name: str = "concat_out",
        dtype: Any = None,
        raise_if_missing: bool = False,
        flatten: bool = False,
    ) -> None:
        super().__init__(columns, None)
        self.output_columns = [output_column_name]
        self.output_column_name = output_column_name
        self.dtype = dtype
        self.raise_if_missing = raise_if_missing
        self.flatten = flatten

    def _dropped(self) -> list[str]:
        return self.columns

    def _outputs(self, block: Block) -> dict[str, Any]:
        names = [name for name in self.columns if name in block.column_names]
        if self.raise_if_missing or not names:
            blocks.require(self.columns, block.column_names)
        parts = [_array(name, block[name]) for name in names]
        if self.flatten:
            joined = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
        elif len(shapes := {part.shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"The values of {names} have different shapes, {sorted(shapes)}. Pass "
                "flatten=True to join them end to end."
            )
        else:
            joined = np.stack(parts, axis=1)
        joined = joined.astype(self.dtype or joined.dtype, copy=False)
        return {self.output_column_name: columns.from_values(joined)}


def _array(name: str, column: pa.ChunkedArray) -> NDArray[Any]:
    if pa.types.is_fixed_size_list(column.type) and not column.null_count:
        flat = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
        return np.asarray(flat).reshape(len(column), column.type.list_size)
    if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
        column = column.cast(pa.float64())
    array = columns.to_numpy(column)
    if array.dtype != object or not any(isinstance(v, list | np.ndarray) for v in array[:1]):
        return array
    try:
        return np.stack(list(array))
    except ValueError:
        raise ValueError(f"The values of {name!r} must all have one shape, but differ.") from None
