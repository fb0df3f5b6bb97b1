"""A small part of Ray Data: lazy tables that stream through tasks and actors in blocks."""

from typing import TYPE_CHECKING

from localray.core.lazy import no_attribute

try:
    import pyarrow as _pyarrow  # noqa: F401
except ImportError as _error:
    raise ImportError(
        f"pyarrow is needed for localray.data, but cannot be imported ({_error}). "
        "Install it with: pip install pyarrow (it is part of the extra localray[data])",
        name="pyarrow",
    ) from _error

from localray.data.compute import ActorPoolStrategy, TaskPoolStrategy
from localray.data.creation import (
    from_items,
    from_pandas,
    from_pandas_refs,
    range,
    read_csv,
    read_parquet,
)
from localray.data.dataset import Dataset

if not TYPE_CHECKING:

    def __getattr__(name):
        raise no_attribute(__name__, name)


__all__ = [
    "ActorPoolStrategy",
    "Dataset",
    "TaskPoolStrategy",
    "from_items",
    "from_pandas",
    "from_pandas_refs",
    "range",
    "read_csv",
    "read_parquet",
]
