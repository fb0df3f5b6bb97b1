"""The type of a column, as `Expr.cast` and `udf` take it."""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa


def _constructor(arrow_type: pa.DataType) -> Any:
    def make(cls: type[DataType]) -> DataType:
        return cls(arrow_type)

    make.__doc__ = f"Arrow's type `{arrow_type}`."
    return classmethod(make)


@dataclass(frozen=True)
class DataType:
    """An Arrow type, a NumPy dtype or a Python class.

    >>> DataType.list(DataType.int32()).to_arrow_dtype()
    ListType(list<item: int32>)
    """

    _physical_dtype: Any

    def __post_init__(self) -> None:
        if not isinstance(self._physical_dtype, pa.DataType | np.dtype | type):
            raise TypeError(
                "A DataType is made from an Arrow type, a NumPy dtype or a Python class, but got "
                f"{self._physical_dtype!r}. Use a constructor such as DataType.int64()."
            )

    int8 = _constructor(pa.int8())
    int16 = _constructor(pa.int16())
    int32 = _constructor(pa.int32())
    int64 = _constructor(pa.int64())
    uint8 = _constructor(pa.uint8())
    uint16 = _constructor(pa.uint16())
    uint32 = _constructor(pa.uint32())
    uint64 = _constructor(pa.uint64())
    float32 = _constructor(pa.float32())
    float64 = _constructor(pa.float64())
    string = _constructor(pa.string())
    binary = _constructor(pa.binary())
    bool = _constructor(pa.bool_())

    @classmethod
    def from_arrow(cls, arrow_type: pa.DataType) -> DataType:
        """Any type of Arrow's."""
        return cls(arrow_type)

    @classmethod
    def from_numpy(cls, numpy_dtype: Any) -> DataType:
        """A NumPy dtype, or its name."""
        return cls(np.dtype(numpy_dtype))

    @classmethod
    def list(cls, value_type: DataType) -> DataType:
        """Lists of any length."""
        return cls(pa.list_(value_type.to_arrow_dtype()))

    @classmethod
    def large_list(cls, value_type: DataType) -> DataType:
        """Lists with 64-bit offsets."""
        return cls(pa.large_list(value_type.to_arrow_dtype()))

    @classmethod
    def fixed_size_list(cls, value_type: DataType, list_size: int) -> DataType:
        """Lists of one length."""
        return cls(pa.list_(value_type.to_arrow_dtype(), list_size))

    @classmethod
    def struct(cls, fields: Iterable[tuple[str, DataType]]) -> DataType:
        """Records with these names and types."""
        return cls(pa.struct([(name, kind.to_arrow_dtype()) for name, kind in fields]))

    @classmethod
    def map(cls, key_type: DataType, value_type: DataType) -> DataType:
        """Mappings from keys to values."""
        return cls(pa.map_(key_type.to_arrow_dtype(), value_type.to_arrow_dtype()))

    @classmethod
    def tensor(cls, shape: Iterable[int], dtype: DataType) -> DataType:
        """Arrays of one shape."""
        shape = tuple(shape)
        if math.prod(shape) <= 0:
            raise ValueError(f"A tensor's shape must be positive, but got {shape}.")
        return cls(pa.fixed_shape_tensor(dtype.to_arrow_dtype(), shape))

    @classmethod
    def temporal(
        cls, temporal_type: str, unit: str | None = None, tz: str | None = None
    ) -> DataType:
        """A "timestamp", "date32", "date64", "time32", "time64" or "duration"."""
        match temporal_type.lower():
            case "timestamp":
                return cls(pa.timestamp(unit or "us", tz))
            case "date32" | "date64" as name:
                return cls(getattr(pa, name)())
            case "time32":
                return cls(pa.time32(unit or "s"))
            case "time64" | "duration" as name:
                return cls(getattr(pa, name)(unit or "us"))
        raise ValueError(
            "temporal_type must be timestamp, date32, date64, time32, time64 or duration, but "
            f"got {temporal_type!r}."
        )

    def is_arrow_type(self) -> builtins.bool:
        """Whether it was made from a type of Arrow's."""
        return isinstance(self._physical_dtype, pa.DataType)

    def is_numpy_type(self) -> builtins.bool:
        """Whether it was made from a NumPy dtype."""
        return isinstance(self._physical_dtype, np.dtype)

    def is_python_type(self) -> builtins.bool:
        """Whether it was made from a Python class."""
        return isinstance(self._physical_dtype, type)

    def to_arrow_dtype(self, values: Iterable[Any] | None = None) -> pa.DataType:
        """The Arrow type. For a Python class it is inferred from `values`, if they are given."""
        if self.is_arrow_type():
            return self._physical_dtype
        if self.is_python_type() and values is not None:
            return pa.infer_type([*values])
        try:
            return pa.from_numpy_dtype(np.dtype(self._physical_dtype))
        except pa.ArrowNotImplementedError:
            raise TypeError(
                f"Arrow has no type for {self._physical_dtype!r}. Use a constructor such as "
                "DataType.int64(), or DataType.from_arrow()."
            ) from None

    def to_numpy_dtype(self) -> np.dtype[Any]:
        """The NumPy dtype, which is `object` where NumPy has no other."""
        kind = self._physical_dtype
        try:
            dtype: np.dtype[Any] = np.dtype(
                kind.to_pandas_dtype() if self.is_arrow_type() else kind
            )
            return dtype
        except (NotImplementedError, TypeError):
            return np.dtype(object)
