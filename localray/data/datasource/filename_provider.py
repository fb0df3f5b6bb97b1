"""The names of written files."""

from __future__ import annotations

import posixpath
from typing import Any


class FilenameProvider:
    """Names the files of a write. Override `get_filename_for_task`.

    If a task writes several files to one directory, each name gets a number before its extension.
    """

    _dataset_uuid: str | None = None
    _file_format: str | None = None

    def __init__(self, dataset_uuid: str | None = None, file_format: str | None = None) -> None:
        self._dataset_uuid = dataset_uuid
        self._file_format = file_format

    def get_filename_for_task(self, write_uuid: str, task_index: int) -> str:
        """A name that no other task of this write has."""
        stem = "_".join(filter(None, [self._dataset_uuid, write_uuid, f"{task_index:06}"]))
        return f"{stem}.{self._file_format}" if self._file_format else stem

    def get_filename_for_block(
        self, block: Any, write_uuid: str, task_index: int, block_index: int
    ) -> str:
        """The name of a task's file for a block."""
        name = self.get_filename_for_task(write_uuid, task_index)
        if "{i}" in name:
            return name.replace("{i}", str(block_index))
        return _suffixed(name, f"_{block_index:06}") if block_index else name

    def get_filename_for_row(
        self,
        row: dict[str, Any],
        write_uuid: str,
        task_index: int,
        block_index: int,
        row_index: int,
    ) -> str:
        """The name of a task's file for a row."""
        name = self.get_filename_for_task(write_uuid, task_index)
        return _suffixed(name, f"_{block_index:06}_{row_index:06}")


def _suffixed(name: str, suffix: str) -> str:
    """The suffix goes before all of `.csv.gz`."""
    directory, base = posixpath.split(name)
    stem, dot, extensions = base.partition(".")
    return posixpath.join(directory, f"{stem}{suffix}{dot}{extensions}")
