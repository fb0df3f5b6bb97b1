"""Base classes by which a `collate_fn` says in what format it takes its batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any


class CollateFn(ABC):
    """Turns a batch into what a training loop gets."""

    _batch_format = "numpy"

    @abstractmethod
    def __call__(self, batch: Any) -> Any: ...


class NumpyBatchCollateFn(CollateFn):
    """A CollateFn that takes a dict of NumPy arrays."""


class ArrowBatchCollateFn(CollateFn):
    """A CollateFn that takes an Arrow table."""

    _batch_format = "pyarrow"


class PandasBatchCollateFn(CollateFn):
    """A CollateFn that takes a DataFrame."""

    _batch_format = "pandas"
