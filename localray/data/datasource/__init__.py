"""Sources and destinations of your own, and the options of those that read and write files."""

from localray.data.datasource.datasink import Datasink, SaveMode, WriteResult, WriteReturnType
from localray.data.datasource.datasource import Datasource, ReadTask
from localray.data.datasource.file_based_datasource import FileBasedDatasource
from localray.data.datasource.file_datasink import BlockBasedFileDatasink, RowBasedFileDatasink
from localray.data.datasource.filename_provider import FilenameProvider
from localray.data.datasource.partitioning import (
    Partitioning,
    PartitionStyle,
    PathPartitionFilter,
    PathPartitionParser,
)
from localray.data.datasource.shuffling import FileShuffleConfig

__all__ = [
    "BlockBasedFileDatasink",
    "Datasink",
    "Datasource",
    "FileBasedDatasource",
    "FileShuffleConfig",
    "FilenameProvider",
    "PartitionStyle",
    "Partitioning",
    "PathPartitionFilter",
    "PathPartitionParser",
    "ReadTask",
    "RowBasedFileDatasink",
    "SaveMode",
    "WriteResult",
    "WriteReturnType",
]
