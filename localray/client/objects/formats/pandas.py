"""Lets the reader of a DataFrame or a Series assign into it. pandas does the pickling itself."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from localray.client.objects.formats.buffers import Buffers, Reducer
from localray.client.objects.formats.numpy import keep_writable


def reducer_for(cls: type) -> Reducer | None:
    if issubclass(cls, pd._libs.internals.Block):
        return _reduce_block
    return _mark_columns if issubclass(cls, pd.DataFrame | pd.Series) else None


def _mark_columns(frame: Any, buffers: Buffers) -> Any:
    # The public accessors return views, and the pickler will meet the blocks' own arrays.
    for block in getattr(frame._mgr, "blocks", ()):
        for array in _arrays_behind(block.values):
            keep_writable(array, buffers)
    return NotImplemented


def _reduce_block(block: Any, buffers: Buffers) -> Any:
    """pandas 3.1's `__reduce_ex__` would replace a strided array with a copy that has no mark."""
    return block.__reduce__()


def _arrays_behind(values: object) -> Iterator[Any]:
    """A column in Arrow has none. An assignment replaces its buffers, and never writes to them."""
    if isinstance(values, np.ndarray):
        yield values
    elif isinstance(values, pd.api.extensions.ExtensionArray):
        # Dates and categories keep their array in a slot.
        for member in (
            getattr(values, "_ndarray", None),
            *getattr(values, "__dict__", {}).values(),
        ):
            yield from _arrays_behind(member)
