"""Writes a trial's checkpoints, each whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable

from localray.tune import files
from localray.tune.checkpoint import Checkpoint

_TUNES_OWN = (
    f"checkpoint_{'[0-9]' * 6}",
    ".partial-*",
    "events.out.tfevents.*",
    "params.json",
    "progress.csv",
    "result.json",
)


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
        if files.is_uri(target):
            _fill_and_upload(fill, target)
        else:
            _fill_and_rename(fill, target)
        self._index += 1
        return name

    def add_copy(self, checkpoint: Checkpoint) -> str:
        source, home = os.path.realpath(checkpoint.path), os.path.realpath(self._trial_path)
        if source == home:  # As from `Checkpoint.from_directory(".")`, since a trial runs here.
            import shutil

            ignore = shutil.ignore_patterns(*_TUNES_OWN)
            return self.add(lambda to: shutil.copytree(home, to, ignore=ignore, dirs_exist_ok=True))
        if home.startswith(os.path.join(source, "")) and not files.is_uri(self._trial_path):
            raise ValueError(
                f"{source} cannot be a checkpoint, because the experiment is stored inside it. "
                "Write the checkpoint to a directory of its own."
            )
        return self.add(checkpoint.to_directory)

    def locate(self, name: str) -> Checkpoint:
        return Checkpoint(f"{self._trial_path}/{name}")


def clear_partial_checkpoints(trial_path: str) -> None:
    """Remove what the trial's earlier processes left unfinished. One may yet be writing."""
    if files.is_uri(trial_path):
        return
    for name in files.names_in(trial_path):
        if name.startswith(files.partial_name("checkpoint_")):
            _discard(os.path.join(trial_path, name))


def _fill_and_rename(fill: Callable[[str], object], target: str) -> None:
    """A process of the trial that was given up for lost may be doing this too. The last wins."""
    partial = f"{files.partial_name(target)}-{os.urandom(4).hex()}"
    replaced = f"{partial}-replaced"
    os.makedirs(partial)
    try:
        fill(partial)
        while not _rename_if_free(partial, target):
            with contextlib.suppress(FileNotFoundError):  # The other has just moved it.
                os.rename(target, replaced)
            files.remove(replaced)
    except BaseException:
        _discard(partial)
        raise


def _rename_if_free(source: str, target: str) -> bool:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _discard(directory: str) -> None:
    import shutil

    shutil.rmtree(directory, ignore_errors=True)


def _fill_and_upload(fill: Callable[[str], object], target: str) -> None:
    """Object stores cannot rename. A partial upload is harmless, as no record refers to it."""
    with files.scratch_directory() as directory:
        fill(directory)
        files.remove(target)
        files.upload(directory, target)
