"""Writes a trial's checkpoints, each whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Callable

from localray.tune import files
from localray.tune.checkpoint import Checkpoint


def checkpoint_name(index: int) -> str:
    return f"checkpoint_{index:06}"


def checkpoint_index(name: str) -> int:
    return int(name.rpartition("_")[2])


class Shelf:
    def __init__(self, trial_path: str, next_index: int) -> None:
        self._trial_path = trial_path
        self._index = next_index

    def add(self, fill: Callable[[str], object]) -> str:
        """Have `fill` write into a local directory, make that a checkpoint, and return its name."""
        name = checkpoint_name(self._index)
        target = self.locate(name).path
        files.remove(target)  # Left by a process that died before the driver had heard of it.
        if files.is_uri(target):
            _fill_and_upload(fill, target)
        else:
            _fill_and_rename(fill, target)
        self._index += 1
        return name

    def locate(self, name: str) -> Checkpoint:
        return Checkpoint(f"{self._trial_path}/{name}")


def _fill_and_rename(fill: Callable[[str], object], target: str) -> None:
    partial = files.partial_name(target)
    files.remove(partial)
    os.makedirs(partial)
    try:
        fill(partial)
        os.rename(partial, target)
    finally:
        files.remove(partial)


def _fill_and_upload(fill: Callable[[str], object], target: str) -> None:
    """Object stores cannot rename. A partial upload is harmless, as no record refers to it."""
    with files.scratch_directory() as directory:
        fill(directory)
        files.upload(directory, target)
