"""What a write with `resume=True` stores, so that it can go on after it was stopped.

docs/reference/formats.md has the format. A part is what one task reads, and its key changes when
its files do.
"""

from __future__ import annotations

import logging
from collections.abc import Hashable

import msgspec
import pyarrow as pa
import pyarrow.fs

from localray.data.io import paths
from localray.data.io.staging import Staged, Staging

VERSION = 1

_logger = logging.getLogger("localray.data")


class _Versioned(msgspec.Struct):
    version: int


class Finished(msgspec.Struct):
    """The record of one part."""

    version: int
    pipeline: list[str]
    write_uuid: str
    next_task: int
    rows: int
    files: list[Staged]


class Progress:
    def __init__(self, staging: Staging, pipeline: list[str]) -> None:
        self._staging = staging
        self._pipeline = pipeline
        self._present: set[str] = set()  # The names in the hidden directory.
        self._stored = self._load()
        self._asked: set[Hashable] = set()
        self._last: Hashable = None
        self._reused: list[Finished] = []  # A record of a part that is no longer read is left out.
        self.first_task = max((each.next_task for each in self._stored.values()), default=0)
        for each in self._stored.values():
            staging.write_uuid = each.write_uuid

    def is_done(self, key: Hashable) -> bool:
        """It is asked once for a task, or for each of a part's blocks in a row."""
        if key != self._last:
            if key in self._asked:
                raise ValueError(
                    "resume=True needs the rows of each input file to come once, and together."
                )
            self._asked.add(key)
            self._last = key
            if str(key) in self._stored:
                self._reused.append(self._stored[str(key)])
        return str(key) in self._stored

    def record(self, key: Hashable, next_task: int, rows: int, files: list[Staged]) -> None:
        staging = self._staging
        if key not in self._asked:
            return
        record = Finished(VERSION, self._pipeline, staging.write_uuid, next_task, rows, files)
        with staging.system.open_output_stream(f"{staging.directory}/{key}.json") as stream:
            stream.write(msgspec.json.encode(record))

    def reused_files(self) -> list[Staged]:
        """One that is in its place already has no name in the hidden directory."""
        files = (file for each in self._reused for file in each.files)
        return [file if file.name in self._present else file._replace(name="") for file in files]

    def report(self) -> None:
        if self._reused:
            rows = sum(each.rows for each in self._reused)
            _logger.info("The write to %s has kept %d rows of an earlier run.", self._root, rows)
        elif not self._asked:
            _logger.warning(
                "resume=True could keep nothing of the write to %s: its rows do not stream from "
                "files or a range.",
                self._root,
            )

    @property
    def _root(self) -> str:
        return self._staging.root

    def _load(self) -> dict[str, Finished]:
        system, directory = self._staging.system, self._staging.directory
        inside = system.get_file_info(pa.fs.FileSelector(directory, allow_not_found=True))
        self._present = {info.base_name for info in inside}
        names = [name for name in self._present if name.endswith(".json")]
        records = paths.each(system, self._read, [f"{directory}/{name}" for name in names])
        return {
            name.removesuffix(".json"): record
            for name, record in zip(names, records, strict=True)
            if record and all(map(self._exists, record.files))
        }

    def _exists(self, file: Staged) -> bool:
        """A driver that was killed while it moved the files has left some in their places."""
        path = f"{self._root}/{file.destination}"
        return file.name in self._present or bool(self._staging.system.get_file_info(path).is_file)

    def _read(self, path: str) -> Finished | None:
        with self._staging.system.open_input_stream(path) as stream:
            data = stream.read()
        again = f"To begin again, delete {self._staging.directory}."
        try:
            if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
                raise ValueError(
                    f"{path} has version {version}, but this release of localray reads version "
                    f"{VERSION}. {again}"
                )
            record = msgspec.json.decode(data, type=Finished)
        except msgspec.DecodeError:  # The driver was killed while it wrote this one.
            return None
        if record.pipeline != self._pipeline:
            raise ValueError(
                f"The unfinished write to {self._root} was of {record.pipeline}, but this one is "
                f"of {self._pipeline}. {again}"
            )
        return record
