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
    from_arrow,
    from_arrow_refs,
    from_dask,
    from_huggingface,
    from_items,
    from_modin,
    from_numpy,
    from_numpy_refs,
    from_pandas,
    from_pandas_refs,
    from_torch,
    range,
    range_tensor,
)
from localray.data.dataset import Dataset
from localray.data.datasource import (
    BlockBasedFileDatasink,
    Datasink,
    Datasource,
    FileShuffleConfig,
    ReadTask,
    RowBasedFileDatasink,
    SaveMode,
)
from localray.data.iterator import DataIterator
from localray.data.preprocessor import Preprocessor
from localray.data.reading import (
    read_binary_files,
    read_csv,
    read_datasource,
    read_images,
    read_json,
    read_numpy,
    read_parquet,
    read_sql,
    read_text,
)
from localray.data.schema import Schema
from localray.data.seeds import RandomSeedConfig

__all__ = [
    "ActorPoolStrategy",
    "BadInput",
    "BlockBasedFileDatasink",
    "DataContext",
    "DataIterator",
    "Dataset",
    "Datasink",
    "Datasource",
    "ExecutionOptions",
    "ExecutionResources",
    "Preprocessor",
    "FileShuffleConfig",
    "ReadTask",
    "RowBasedFileDatasink",
    "SaveMode",
    "RandomSeedConfig",
    "Schema",
    "TaskPoolStrategy",
    "from_arrow",
    "from_arrow_refs",
    "from_dask",
    "from_huggingface",
    "from_items",
    "from_modin",
    "from_numpy",
    "from_numpy_refs",
    "from_pandas",
    "from_pandas_refs",
    "from_torch",
    "range",
    "range_tensor",
    "read_binary_files",
    "read_csv",
    "read_datasource",
    "read_images",
    "read_json",
    "read_numpy",
    "read_parquet",
    "read_sql",
    "read_text",
]
