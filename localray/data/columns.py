"""Python values as Arrow columns, and back.

A column has one of three forms: a type of Arrow's own, a tensor if its values are arrays of one
shape, or else pickles.
"""

from __future__ import annotations

import contextlib
import datetime
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import localray

_NOT_ARROWS = (pa.ArrowException, OverflowError, TypeError, ValueError)
TEXTS = (pa.string(), pa.large_string())
# If Arrow infers just this type for values that begin with such a one, it has changed none of them.
_SIMPLE = {int: pa.int64(), str: pa.string(), bool: pa.bool_()}
_MERGED = ({str, bytes}, {bool, float}, {datetime.date, datetime.datetime})
_FOR_VIEWS = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
_SAMPLE = 256  # Values that show whether a column's texts repeat.


class _PickleType(pa.ExtensionType):  # type: ignore[misc]
    """It is not registered with Arrow, so no file that is read can claim to hold pickles."""

    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "localray.pickle")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: object, serialized: bytes) -> _PickleType:
        return cls()


class _FineTime(datetime.time):
    """A time of day with the digits that Python's lacks. Unlike for moments, pandas has none."""

    nanosecond = 0

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _FineTime, (self.hour, self.minute, self.second, self.microsecond), vars(self)


def from_values(values: Sequence[Any] | NDArray[Any], was: pa.DataType | None = None) -> pa.Array:
    """`was` is the type that the values may have come from. It stays if inference would lose it."""
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return _tensors(values)
    if not isinstance(values, np.ndarray) or values.dtype == object:
        # Otherwise a run of small numbers would get another type than one with a large number.
        is_special = was is not None and _is_lost_in_python(was) and not is_pickled(was)
        if len(values) and type(values[0]) in _SIMPLE and not is_special:
            with contextlib.suppress(*_NOT_ARROWS):
                if (array := pa.array(values)).type == _SIMPLE[type(values[0])]:
                    return array
        return _from_objects(values if type(values) is list else list(values), was)
    try:
        return pa.array(values)
    except _NOT_ARROWS:
        return pickled(values)


def from_series(series: Any, was: pa.DataType | None = None) -> pa.Array:
    try:
        if not isinstance(series.dtype, np.dtype):
            return pa.array(series)
    except _NOT_ARROWS:
        return pickled(series.tolist())
    values = series.to_numpy()
    if values.dtype != object:
        return from_values(values.copy() if values.flags.writeable else values)
    if set(map(type, values[~(is_missing := series.isna().to_numpy())])) in ({str}, {bool}):
        values = np.where(is_missing, None, values)  # pandas marks a gap among these with NaN.
    return from_values(values, was)


def restored(array: pa.Array, original: pa.ChunkedArray) -> pa.Array:
    """Put back what NumPy could not hold of a column: its nulls, or its time zone."""
    kind, was = array.type, original.type
    if pa.types.is_dictionary(was):
        was = was.value_type
    if pa.types.is_timestamp(kind) and not kind.tz:
        if pa.types.is_timestamp(was) and was.tz:
            return array.cast(pa.timestamp(kind.unit, was.tz))
        return _cast_if_exact(array, was) if pa.types.is_date64(was) else array
    if not (original.null_count and pa.types.is_floating(kind)):
        return array
    if array.null_count:
        return _cast_if_exact(array, was) if pa.types.is_integer(was) else array
    values = array.to_numpy()
    is_gap = np.isnan(values)
    if pa.types.is_integer(was):
        return _cast_if_exact(pa.array(values, mask=is_gap), was)
    if not pa.types.is_floating(was):
        return array
    if has_nan(original):
        if len(array) != len(original):
            return array
        is_gap &= to_numpy(original.is_null())
    return pa.array(values, mask=is_gap)


def pickled(values: Sequence[Any] | NDArray[Any]) -> pa.Array:
    pickles = [
        pickle.dumps(value, 5)
        if type(value) is np.ndarray and not value.dtype.hasobject and value.flags.writeable
        else localray.cloudpickle.dumps(value)
        for value in values
    ]
    return pa.ExtensionArray.from_storage(_PickleType(), pa.array(pickles, pa.large_binary()))


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The same values, with no view, dictionary or short decimal, which many kernels refuse."""
    if pa.types.is_dictionary(column.type):
        kind = without_views(column.type.value_type)
        chunks = [chunk.dictionary.cast(kind).take(chunk.indices) for chunk in column.chunks]
        column = pa.chunked_array(chunks, kind)
    kind = without_views(column.type)
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        kind = pa.decimal128(kind.precision, kind.scale)
    return column if kind == column.type else column.cast(kind)


def without_views(kind: pa.DataType) -> pa.DataType:
    # An older pyarrow has no predicates for the views.
    return _with_leaves(kind, lambda leaf: _FOR_VIEWS.get(str(leaf), leaf))


def is_pickled(kind: pa.DataType) -> bool:
    return isinstance(kind, _PickleType)


def is_native(column: pa.ChunkedArray) -> bool:
    return not isinstance(column.type, _PickleType | pa.FixedShapeTensorType)


def to_values(column: pa.ChunkedArray) -> list[Any]:
    if isinstance(column.type, _PickleType):
        pickles = (data for chunk in column.chunks for data in chunk.storage.to_pylist())
        return [data and pickle.loads(data) for data in pickles]
    if isinstance(column.type, pa.FixedShapeTensorType):
        return list(to_numpy(column).copy())  # A row must not pin its whole block in the store.
    if column.type == pa.time64("ns"):
        return _fine_times(column)
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if (is_number and not column.null_count) or column.type in TEXTS:
        return to_numpy(column).tolist()  # type: ignore[no-any-return]  # It makes no scalars.
    return column.to_pylist()  # type: ignore[no-any-return]


def to_numpy(column: pa.ChunkedArray) -> NDArray[Any]:
    """A read-only view, where Arrow's layout is NumPy's. Python values, where NumPy would round."""
    if isinstance(column.type, _PickleType):
        return objects(to_values(column))
    if isinstance(column.type, pa.FixedShapeTensorType):
        flat = _whole(column).storage.flatten().to_numpy(zero_copy_only=False)
        return np.asarray(flat).reshape(len(column), *column.type.shape)
    if has_short_dictionaries(column) and column.type.value_type in TEXTS:
        return _shared_texts(column)
    if not pa.types.is_primitive(column.type):
        column = plain(column)
        if column.type in TEXTS and _repeats(column):
            return _shared_texts(column.dictionary_encode())
    if not fits_numpy(column):
        is_time = column.type == pa.time64("ns")
        return objects(_fine_times(column) if is_time else column.to_pylist())
    return np.asarray(_whole(column).to_numpy(zero_copy_only=False))


def fits_numpy(column: pa.ChunkedArray) -> bool:
    """Whether Arrow's own conversion to NumPy or pandas keeps every value."""
    kind = column.type
    if pa.types.is_integer(kind):
        if not column.null_count or kind.bit_width < 64:
            return True
        present = _whole(column).drop_null().to_numpy()
        return not len(present) or max(-int(present.min()), int(present.max())) <= 2**53
    if not kind.num_fields:
        return not isinstance(kind, pa.BaseExtensionType) and kind != pa.time64("ns")
    if not _is_list(kind):
        return False
    items = pa.chunked_array([chunk.flatten() for chunk in column.chunks], kind.value_type)
    return not (items.null_count or pa.types.is_temporal(items.type)) and fits_numpy(items)


def has_short_dictionaries(column: pa.ChunkedArray) -> bool:
    """Whether work on the dictionaries of its chunks is less than on its rows."""
    if not pa.types.is_dictionary(column.type):
        return False
    return 0 < sum(len(chunk.dictionary) for chunk in column.chunks) <= len(column)


def in_zone_of(value: Any, other: Any) -> Any:
    """The same moments, since Arrow refuses to combine two time zones."""
    zones = [getattr(each.type, "tz", None) for each in (value, other)]
    return value.cast(pa.timestamp(value.type.unit, zones[1])) if all(zones) else value


def has_nan(column: pa.ChunkedArray) -> bool:
    """Whether it has NaN itself, and not only nulls that NumPy shows so."""
    if not pa.types.is_floating(column.type):
        return False
    return bool(np.isnan(to_numpy(column)).sum() > column.null_count)


def has_gaps(column: pa.ChunkedArray) -> bool:
    """Whether it has nulls for which NumPy's usual dtype has no value."""
    kind = column.type
    return bool(column.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)))


def objects(values: list[Any]) -> NDArray[Any]:
    """One element for each value, where `np.array` would look inside them."""
    return np.fromiter(values, object, len(values))


def _shared_texts(column: pa.ChunkedArray) -> NDArray[Any]:
    """A few strings serve all rows of a dictionary."""
    encoded = _whole(column)
    texts = objects([*encoded.dictionary.to_pylist(), None])
    indices = encoded.indices
    if indices.null_count:
        indices = indices.cast(pa.int64()).fill_null(len(texts) - 1)
    return np.asarray(texts.take(indices.to_numpy()))


def _repeats(column: pa.ChunkedArray) -> bool:
    return len(column) >= 4 * _SAMPLE and len(column.slice(0, _SAMPLE).unique()) <= _SAMPLE // 2


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _from_objects(values: list[Any], was: pa.DataType | None) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if was is not None and not isinstance(was, _PickleType | pa.FixedShapeTensorType):
        if not kinds:
            return pa.nulls(len(values), was.value_type if pa.types.is_dictionary(was) else was)
        if kinds == {np.ndarray} and _is_list(was):  # That is how NumPy shows a column of lists.
            with contextlib.suppress(*_NOT_ARROWS):
                return pa.array(values)
        elif _is_lost_in_python(was) and (array := _as_type(values, was)) is not None:
            return array
    if any(issubclass(kind, np.ndarray) for kind in kinds):
        return _arrays(values)
    if _would_change(values, kinds):
        return pickled(values)
    try:
        return _with_nanoseconds(pa.array(values), values)
    except _NOT_ARROWS:  # Half of all 64-bit hashes are too large for the integers that it infers.
        unsigned = _as_type(values, pa.uint64()) if kinds == {int} else None
        return pickled(values) if unsigned is None else unsigned


def _would_change(values: list[Any], kinds: set[type]) -> bool:
    """Whether Arrow would accept these values, and turn some into others."""
    if any(issubclass(kind, tuple | set) for kind in kinds):
        return True
    if any(pair <= kinds for pair in _MERGED):
        return True
    if kinds == {datetime.datetime}:
        return len({value.tzinfo is None for value in values if value}) > 1
    return False


def _with_nanoseconds(array: pa.Array, values: list[Any]) -> pa.Array:
    """Arrow infers microseconds, also for values that have more digits."""

    def finer(leaf: pa.DataType) -> pa.DataType:
        if pa.types.is_timestamp(leaf):
            return pa.timestamp("ns", leaf.tz)
        return pa.duration("ns") if pa.types.is_duration(leaf) else leaf

    if pa.types.is_time64(array.type) and _has_nanoseconds(values):
        extra = np.array([getattr(value, "nanosecond", 0) for value in values])
        whole = array.cast(pa.int64()).fill_null(0).to_numpy()
        return pa.array(1000 * whole + extra, pa.time64("ns"), mask=np.asarray(array.is_null()))
    kind = _with_leaves(array.type, finer)
    return pa.array(values, kind) if kind != array.type and _has_nanoseconds(values) else array


def _has_nanoseconds(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_nanoseconds, value.values() if isinstance(value, dict) else value))
    return bool(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0))


def _fine_times(column: pa.ChunkedArray) -> list[Any]:
    times: list[Any] = column.cast(pa.time64("us"), safe=False).to_pylist()
    extra = column.cast(pa.int64()).fill_null(0).to_numpy() % 1000
    for row in np.flatnonzero(extra):
        times[row] = _FineTime.fromisoformat(times[row].isoformat())
        times[row].nanosecond = int(extra[row])
    return times


def _with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """The same nesting, with other types at its ends."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(_with_leaves(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(list(map(inner, kind)))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if _is_list(kind):
        return pa.list_(inner(kind.value_field), getattr(kind, "list_size", -1))
    return change(kind)


def _is_lost_in_python(kind: pa.DataType) -> bool:
    """Whether inference from a type's Python values may round them, fail, or vary by block."""
    if pa.types.is_map(kind) or pa.types.is_decimal(kind) or pa.types.is_uint64(kind):
        return True
    if isinstance(kind, pa.BaseExtensionType) or getattr(kind, "unit", "us") != "us":
        return True
    return any(_is_lost_in_python(kind.field(index).type) for index in range(kind.num_fields))


def _as_type(values: list[Any], kind: pa.DataType) -> pa.Array | None:
    """None unless the type gives back these very values."""
    if pa.types.is_time64(kind) and _has_nanoseconds(values):
        return None
    with contextlib.suppress(*_NOT_ARROWS):
        back = (array := pa.array(values, kind)).to_pylist()
        # Equal values may still differ, as 1 and Decimal(1) do, or one moment in two zones.
        first = next(index for index, value in enumerate(values) if value is not None)
        if back == values and str(back[first]) == str(values[first]):
            return array if type(back[first]) is type(values[first]) else None
    return None


def _cast_if_exact(array: pa.Array, kind: pa.DataType) -> pa.Array:
    with contextlib.suppress(pa.ArrowException):
        if (cast := array.cast(kind)).cast(array.type).equals(array):
            return cast
    return array


def _is_list(kind: pa.DataType) -> bool:
    is_fixed = pa.types.is_fixed_size_list(kind)
    return bool(is_fixed or pa.types.is_list(kind) or pa.types.is_large_list(kind))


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
