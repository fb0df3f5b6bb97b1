"""Writes a trial's checkpoints, each whole or not at all.

A process that was given up for lost may still be running, and finish a checkpoint at any time.
It can never replace one of its successor's, because no two processes write to the same place:

- On a disk, a process writes a draft under a name of its own. Only the driver renames drafts, and
  it does not hear from a process that it has given up.
- Object stores cannot rename. There the successor's checkpoints belong to a new *series*, which
  is part of their names.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from localray.filesystems import files
from localray.filesystems.location import Location
from localray.training.checkpoint import Checkpoint

_TUNES_OWN = (
    f"checkpoint_{'[0-9]' * 6}",
    f"{files.PARTIAL_PREFIX}*",
    "events.out.tfevents.*",
    "params.json",
    "progress.csv",
    "result.json",
)


def checkpoint_name(index: int, series: str = "") -> str:
    return f"checkpoint_{series}_{index:06}" if series else f"checkpoint_{index:06}"


def checkpoint_index(name: str) -> int:
    return int(name.rpartition("_")[2])


def new_series() -> str:
    """It is the time, so that the names of later checkpoints sort after those of earlier ones."""
    return f"{time.time_ns() // 1000:x}"


class Draft(NamedTuple):
    """A checkpoint that is written, and that counts once the driver has accepted it."""

    name: str
    partial: str | None  # The directory to rename, on a disk.

    def accept(self) -> str:
        if self.partial:
            target = os.path.join(os.path.dirname(self.partial), self.name)
            files.remove(target)  # A driver may have died before it could record this one.
            os.rename(self.partial, target)
        return self.name


class Shelf:
    def __init__(self, home: Location, next_index: int, series: str) -> None:
        self._home = home
        self._index = next_index
        self._series = series

    def add(self, fill: Callable[[str], object]) -> Draft:
        """Have `fill` write the next checkpoint into a local directory."""
        name = checkpoint_name(self._index, self._series)
        if self._home.is_remote:
            _fill_and_upload(fill, self._home / name)
            draft = Draft(name, None)
        else:
            draft = Draft(name, _fill_partial(fill, (self._home / name).path))
        self._index += 1
        return draft

    def add_copy(self, checkpoint: Checkpoint) -> Draft:
        if self._home.is_remote or checkpoint._location.is_remote:
            return self.add(checkpoint.to_directory)
        source, home = os.path.realpath(checkpoint.path), os.path.realpath(self._home.path)
        if source == home:  # As from `Checkpoint.from_directory(".")`, since a trial runs here.
            import shutil

            ignore = shutil.ignore_patterns(*_TUNES_OWN)
            return self.add(lambda to: shutil.copytree(home, to, ignore=ignore, dirs_exist_ok=True))
        if home.startswith(os.path.join(source, "")):
            raise ValueError(
                f"{source} cannot be a checkpoint, because the experiment is stored inside it. "
                "Write the checkpoint to a directory of its own."
            )
        return self.add(checkpoint.to_directory)

    def locate(self, name: str) -> Checkpoint:
        return Checkpoint((self._home / name).path, self._home.filesystem)


def clear_drafts(home: Location) -> None:
    """Remove what the trial's earlier processes left on a disk. One may yet be writing."""
    if home.is_remote:
        return
    for name in home.names():
        if name.startswith(files.partial_name("checkpoint_")):
            files.discard((home / name).path)


def _fill_partial(fill: Callable[[str], object], target: str) -> str:
    partial = f"{files.partial_name(target)}-{os.urandom(4).hex()}"
    os.makedirs(partial)
    try:
        with files.naming(target):
            fill(partial)
    except BaseException:
        files.discard(partial)
        raise
    return partial


def _fill_and_upload(fill: Callable[[str], object], target: Location) -> None:
    """An upload that is cut short is harmless, as no record refers to it."""
    with files.scratch_directory() as directory:
        with files.naming(directory):
            fill(directory)
        if not Location(directory).file_names():  # An object store has no empty directories.
            files.write(f"{directory}/.empty", b"")
        target.upload_directory(directory)
