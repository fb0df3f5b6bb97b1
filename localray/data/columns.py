"""Python values as Arrow columns, and back.

A column has one of three forms: a type of Arrow's own, a tensor if its values are arrays of one
shape, or else pickles.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import localray

_NOT_ARROWS = (pa.ArrowException, OverflowError, TypeError, ValueError)


class _PickleType(pa.ExtensionType):  # type: ignore[misc]
    """It is not registered with Arrow, so no file that is read can claim to hold pickles."""

    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "localray.pickle")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: object, serialized: bytes) -> _PickleType:
        return cls()


def from_values(values: Sequence[Any] | NDArray[Any]) -> pa.Array:
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return _tensors(values)
    if not isinstance(values, np.ndarray) or values.dtype == object:
        values = list(values)
        if any(isinstance(value, np.ndarray) for value in values):
            return _arrays(values)
        if any(isinstance(value, tuple | set) for value in values):  # Arrow would make them lists.
            return pickled(values)
    try:
        return pa.array(values)
    except _NOT_ARROWS:
        return pickled(values)


def from_series(series: Any) -> pa.Array:
    if isinstance(series.dtype, np.dtype):
        return from_values(series.to_numpy())
    try:
        return pa.array(series)
    except _NOT_ARROWS:
        return pickled(series.tolist())


def pickled(values: Sequence[Any] | NDArray[Any]) -> pa.Array:
    pickles = [localray.cloudpickle.dumps(value) for value in values]
    return pa.ExtensionArray.from_storage(_PickleType(), pa.array(pickles, pa.large_binary()))


def is_native(column: pa.ChunkedArray) -> bool:
    return not isinstance(column.type, _PickleType | pa.FixedShapeTensorType)


def to_values(column: pa.ChunkedArray) -> list[Any]:
    if isinstance(column.type, _PickleType):
        pickles = (data for chunk in column.chunks for data in chunk.storage.to_pylist())
        return [data and pickle.loads(data) for data in pickles]
    if isinstance(column.type, pa.FixedShapeTensorType):
        return list(to_numpy(column).copy())  # A row must not pin its whole block in the store.
    values: list[Any] = column.to_pylist()
    return values


def to_numpy(column: pa.ChunkedArray) -> NDArray[Any]:
    """A read-only view, where Arrow's layout is NumPy's."""
    if isinstance(column.type, _PickleType):
        return objects(to_values(column))
    whole = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column.type, pa.FixedShapeTensorType):
        flat = whole.storage.flatten().to_numpy(zero_copy_only=False)
        return np.asarray(flat).reshape(len(whole), *column.type.shape)
    if pa.types.is_dictionary(column.type):
        whole = whole.dictionary_decode()
    return np.asarray(whole.to_numpy(zero_copy_only=False))


def objects(values: list[Any]) -> NDArray[Any]:
    """One element for each value, where `np.array` would look inside them."""
    return np.fromiter(values, object, len(values))


def _arrays(values: list[Any]) -> pa.Array:
    forms = {(v.shape, v.dtype) if type(v) is np.ndarray else None for v in values}
    return from_values(np.stack(values)) if len(forms) == 1 and any(forms) else pickled(values)


def _tensors(values: NDArray[Any]) -> pa.Array:
    if values.dtype.kind not in "biuf" or not values.dtype.isnative or not values.size:
        return pickled(values)
    flat = pa.array(np.ascontiguousarray(values).reshape(-1))
    storage = pa.FixedSizeListArray.from_arrays(flat, values[0].size)
    return pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(flat.type, values.shape[1:]), storage
    )
