"""What the built-in preprocessors share: each computes some columns from others."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from localray.data import blocks, columns
from localray.data.blocks import Block
from localray.data.preprocessor import Preprocessor


class ColumnPreprocessor(Preprocessor):
    def __init__(self, columns: Sequence[str], output_columns: Sequence[str] | None) -> None:
        super().__init__()
        self.columns = _names("columns", columns)
        self.output_columns = _names(
            "output_columns", columns if output_columns is None else output_columns
        )
        if len(self.output_columns) != len(self.columns):
            raise ValueError(
                "The length of output_columns must match the length of columns, but got "
                f"{self.output_columns} for {self.columns}."
            )

    @classmethod
    def preferred_batch_format(cls) -> str:
        """Arrow's, in which the other columns are not converted."""
        return "pyarrow"

    def __repr__(self) -> str:
        names = [name for name in inspect.signature(type(self)).parameters if hasattr(self, name)]
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({shown})"

    def _transform_column(self, name: str, column: pa.ChunkedArray) -> Any:
        raise NotImplementedError

    def _outputs(self, block: Block) -> dict[str, Any]:
        blocks.require(self.columns, block.column_names)
        return {
            output: self._transform_column(name, block[name])
            for name, output in zip(self.columns, self.output_columns, strict=True)
        }

    def _dropped(self) -> list[str]:
        return []

    def _transform_arrow(self, block: Block) -> Block:
        outputs = self._outputs(block)
        block = block.select([name for name in block.column_names if name not in self._dropped()])
        for name, column in outputs.items():
            block = blocks.with_column(block, name, column)
        return block

    def _transform_pandas(self, frame: Any) -> Any:
        inputs = frame[[name for name in self.columns if name in frame]].reset_index(drop=True)
        block = (
            blocks.from_frame(inputs) if len(inputs.columns) else blocks.without_columns(len(frame))
        )
        outputs = blocks.to_frame(pa.table(self._outputs(block))).set_axis(frame.index)
        return frame.drop(columns=self._dropped(), errors="ignore").assign(**outputs)


def with_nulls(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The plain column, with null where pandas has put NaN for a missing value."""
    if not columns.is_native(column):
        values = columns.to_values(column)
        known = [None if isinstance(each, float) and each != each else each for each in values]
        return pa.chunked_array([columns.from_values(known)])
    column = columns.plain(column)
    return (
        pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column
    )


def _names(parameter: str, names: Sequence[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"{parameter} must be a list of names, such as [{names!r}].")
    return list(names)
