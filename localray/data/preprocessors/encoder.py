"""Preprocessors that turn categories into numbers. Categories are numbered in sorted order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localray.data import blocks, columns
from localray.data.aggregate import Unique
from localray.data.blocks import Block
from localray.data.checks import check_count
from localray.data.preprocessors.base import ColumnPreprocessor, with_nulls
from localray.data.relational.kernels.groups import hashable

if TYPE_CHECKING:
    from localray.data.dataset import Dataset


class _Encoder(ColumnPreprocessor):
    def _learn(self, name: str, values: Iterable[Any]) -> None:
        categories = [hashable(value) for value in values]
        if any(map(_is_missing, categories)):
            raise _null_error("fit", name)
        numbers = {value: number for number, value in enumerate(_sorted(name, categories))}
        self.stats_[f"unique_values({name})"] = numbers

    def _categories(self, name: str) -> list[Any]:
        return list(self.stats_[f"unique_values({name})"])

    def _encode(self, name: str, column: pa.ChunkedArray) -> pa.Array:
        column = with_nulls(column)
        if column.null_count:
            raise _null_error("transform", name)
        return _positions(column, self._categories(name))


class OrdinalEncoder(_Encoder):
    """Replaces each category with its number, and one that `fit` did not see with null.

    `encode_lists` encodes the elements of a list. Otherwise a whole list is one category.
    """

    def __init__(
        self,
        columns: Sequence[str],
        *,
        encode_lists: bool = True,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.encode_lists = encode_lists

    def _fit(self, ds: Dataset) -> None:
        for name, values in _distinct(ds, self.columns, self.encode_lists).items():
            self._learn(name, values)

    def _transform_column(self, name: str, column: pa.ChunkedArray) -> pa.Array:
        rows = columns.to_values(column) if self.encode_lists and _may_hold_lists(column) else []
        if not rows or not all(isinstance(row, list | tuple | np.ndarray) for row in rows):
            return self._encode(name, column)
        elements = pa.chunked_array([columns.from_values([each for row in rows for each in row])])
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, self._encode(name, elements))


class OneHotEncoder(_Encoder):
    """Replaces each category with a vector that has a 1 in its place, and otherwise zeros.

    `max_categories` keeps only so many of a column's most frequent ones. Any other value becomes
    all zeros.
    """

    def __init__(
        self,
        columns: Sequence[str],
        *,
        max_categories: Mapping[str, int] | None = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.max_categories = dict(max_categories or {})
        for name, count in self.max_categories.items():
            check_count(f"max_categories[{name!r}]", count)
            if name not in self.columns:
                raise ValueError(f"max_categories names {name!r}, which is not in {self.columns}.")

    def _fit(self, ds: Dataset) -> None:
        found = _distinct(ds, [name for name in self.columns if name not in self.max_categories])
        for name in self.columns:
            most = self.max_categories.get(name)
            self._learn(name, _most_frequent(ds, name, most) if most else found[name])

    def _transform_column(self, name: str, column: pa.ChunkedArray) -> pa.Array:
        numbers = self._encode(name, column).fill_null(-1).to_numpy()
        vectors = np.zeros((len(numbers), len(self._categories(name))), np.uint8)
        rows = np.flatnonzero(numbers >= 0)
        vectors[rows, numbers[rows]] = 1
        return pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])


class LabelEncoder(_Encoder):
    """Replaces each label with its number, and one that `fit` did not see with null."""

    def __init__(self, label_column: str, *, output_column: str | None = None) -> None:
        self.label_column = label_column
        self.output_column = output_column or label_column
        super().__init__([label_column], [self.output_column])

    def inverse_transform(self, ds: Dataset) -> Dataset:
        """The Dataset with the labels that the numbers in the output column stand for."""
        self._check_fitted("inverse_transform")
        label_column, output_column = self.label_column, self.output_column
        labels = columns.from_values(self._categories(label_column))

        def decode(block: Block) -> Block:
            found = labels.take(_positions(with_nulls(block[output_column]), range(len(labels))))
            return blocks.with_column(block, label_column, found)

        return ds.map_batches(decode, batch_format="pyarrow")

    def _fit(self, ds: Dataset) -> None:
        self._learn(self.label_column, ds.unique(self.label_column))

    def _transform_column(self, name: str, column: pa.ChunkedArray) -> pa.Array:
        return self._encode(name, column)


class Categorizer(ColumnPreprocessor):
    """Makes columns categorical, with the same categories in every batch.

    `dtypes` gives the `pandas.CategoricalDtype` of some columns, and `fit` finds the others.
    """

    def __init__(
        self,
        columns: Sequence[str],
        dtypes: Mapping[str, Any] | None = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.dtypes = dict(dtypes or {})

    def _fit(self, ds: Dataset) -> None:
        import pandas as pd

        found = _distinct(ds, [name for name in self.columns if name not in self.dtypes])
        self.stats_ = dict(self.dtypes)
        for name, values in found.items():
            known = [value for value in values if not _is_missing(value)]
            self.stats_[name] = pd.CategoricalDtype(_sorted(name, known))

    def _transform_column(self, name: str, column: pa.ChunkedArray) -> pa.Array:
        dtype = self.stats_[name]
        categories = dtype.categories.tolist()
        numbers = _positions(with_nulls(column), categories)
        width = np.min_scalar_type(-len(categories) - 1)
        return pa.DictionaryArray.from_arrays(
            numbers.cast(pa.from_numpy_dtype(width)),
            pa.array(categories),
            ordered=bool(dtype.ordered),
        )


def _distinct(ds: Dataset, names: list[str], encode_lists: bool = False) -> dict[str, list[Any]]:
    wanted = [Unique(name, alias_name=name, encode_lists=encode_lists) for name in names]
    return ds.aggregate(*wanted) if wanted else {}


def _most_frequent(ds: Dataset, name: str, count: int) -> list[Any]:
    """Of equally frequent values, the lesser come first."""
    rows = ds.groupby(name).count().take_all()
    counts = {hashable(row[name]): row["count()"] for row in rows}
    if any(map(_is_missing, counts)):
        raise _null_error("fit", name)
    return sorted(_sorted(name, counts), key=lambda value: -counts[value])[:count]


def _positions(column: pa.ChunkedArray, categories: Sequence[Any]) -> pa.Array:
    """The place of each value among the categories, or null."""
    if not _may_hold_lists(column):
        try:
            found = pc.index_in(column, value_set=pa.array(categories))
            return found.cast(pa.int64()).combine_chunks()
        except (pa.ArrowException, OverflowError):
            pass  # The categories are of other types than the column.
    numbers = {value: number for number, value in enumerate(categories)}
    return pa.array([numbers.get(hashable(v)) for v in columns.to_values(column)], pa.int64())


def _may_hold_lists(column: pa.ChunkedArray) -> bool:
    return not columns.is_native(column) or pa.types.is_nested(column.type)


def _sorted(name: str, values: Iterable[Any]) -> list[Any]:
    try:
        return sorted(set(values))
    except TypeError as error:
        raise TypeError(
            f"The values of {name!r} must be of one type to be sorted: {error}"
        ) from None


def _is_missing(value: Any) -> bool:
    return value is None or value != value


def _null_error(verb: str, name: str) -> ValueError:
    return ValueError(
        f"Unable to {verb} column {name!r} because it contains null values. Fill them in first, "
        "for example with SimpleImputer."
    )
