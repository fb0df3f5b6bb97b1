"""Stores each large array once, however many of joblib's batches contain it."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

import localray
from localray.core import locks


class StoredArrays:
    """Recognises arrays by identity. Use it for one call of `Parallel`, as they may then change."""

    def __init__(self, threshold: int | None) -> None:
        self._threshold = threshold
        self._lock = locks.plain()
        self._refs: dict[int, tuple[weakref.ref[Any], localray.ObjectRef[Any]]] = {}

    def ref_to(self, value: object) -> localray.ObjectRef[Any] | None:
        """None for anything that should travel with its batch."""
        if not self._is_worth_storing(value):
            return None
        key = id(value)
        with self._lock:
            if key not in self._refs:
                watch = weakref.ref(value, lambda _: self._refs.pop(key, None))
                self._refs[key] = watch, localray.put(np.asarray(value))
            return self._refs[key][1]

    def clear(self) -> None:
        with self._lock:
            self._refs.clear()

    def _is_worth_storing(self, value: object) -> bool:
        if type(value) is np.memmap:
            return True  # A stored array is read-only. Writes to a copy would be lost in silence.
        return (
            type(value) is np.ndarray
            and self._threshold is not None
            and value.nbytes > self._threshold
            and not value.dtype.hasobject
        )
