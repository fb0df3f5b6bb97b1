"""Ray Data's API: lazy tables that stream through tasks and actors in blocks."""

try:
    import pyarrow as _pyarrow  # noqa: F401
except ImportError as _error:
    raise ImportError(
        f"pyarrow is needed for localray.data, but cannot be imported ({_error}). "
        "Install it with: pip install pyarrow (it is part of the extra localray[data])",
        name="pyarrow",
    ) from _error

from localray.data.compute import ActorPoolStrategy, TaskPoolStrategy
from localray.data.context import BadInput, DataContext, ExecutionOptions, ExecutionResources
from localray.data.creation import (
    from_items,
    from_pandas,
    from_pandas_refs,
    range,
    read_csv,
    read_parquet,
)
from localray.data.dataset import Dataset
from localray.data.iterator import DataIterator
from localray.data.preprocessor import Preprocessor
from localray.data.schema import Schema

__all__ = [
    "ActorPoolStrategy",
    "BadInput",
    "DataContext",
    "DataIterator",
    "Dataset",
    "ExecutionOptions",
    "ExecutionResources",
    "Preprocessor",
    "Schema",
    "TaskPoolStrategy",
    "from_items",
    "from_pandas",
    "from_pandas_refs",
    "range",
    "read_csv",
    "read_parquet",
]
