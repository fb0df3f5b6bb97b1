"""Moves a worker's checkpoints to and from storage: directly, or else through the driver."""

from __future__ import annotations

import os
import tempfile
import threading

from localray.filesystems import files
from localray.filesystems.location import Location
from localray.train.messages import (
    CHUNK,
    Assignment,
    FinishPart,
    GetChunk,
    ListFiles,
    Part,
    PutChunk,
)
from localray.train.worker.link import Link
from localray.training.checkpoint import Checkpoint
from localray.training.shelf import Shelf, checkpoint_name


def store_part(
    checkpoint: Checkpoint, home: Location, series: str, report: int, name: str | None
) -> Part:
    """On a disk this is a draft, which only the driver renames. See `Shelf` for why."""
    if not checkpoint._location.is_remote and not os.path.isdir(checkpoint.path):
        raise FileNotFoundError(f"A checkpoint is a directory, but {checkpoint._location} is none.")
    if not home.is_remote:
        if os.path.realpath(checkpoint.path) == os.path.realpath(home.path):
            raise ValueError(f"{home} is the run's directory. Give a checkpoint one of its own.")
        draft = Shelf(home, report, series).add_copy(checkpoint)
        return Part(Checkpoint(str(draft.partial)), is_draft=True)
    target = home / (name or checkpoint_name(report, series))
    with checkpoint.as_directory() as directory:
        target.upload_directory(directory)
        if not Location(directory).file_names():  # An object store has no empty directories.
            (target / ".empty").write(b"")
    return Part(Checkpoint(target.path, target.filesystem), is_draft=False)


def discard_downloads(series: str, rank: int) -> None:
    files.discard(_downloads(series, rank))


def _downloads(series: str, rank: int) -> str:
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return f"{root}/localray-train-{series}-{rank}"


class Transfers:
    def __init__(self, assignment: Assignment, link: Link) -> None:
        self._home, self._series = assignment.home, assignment.series
        self._rank = assignment.position.world_rank
        self._link = link
        # This is the last checkpoint that was downloaded, and its local copy.
        self._downloaded: tuple[Checkpoint, Checkpoint] | None = None
        self._one_download = threading.Lock()
        self.is_relayed = not _is_reachable(assignment.marker, assignment.is_marker_new)
        first = assignment.checkpoint
        # The first checkpoint may be anywhere, such as on the driver's own disk.
        self._hidden = first if first and not (self.is_relayed or _exists(first)) else None

    @property
    def may_download(self) -> bool:
        return self.is_relayed or self._hidden is not None

    def upload(self, checkpoint: Checkpoint, report: int, name: str | None) -> Part:
        if not self.is_relayed:
            return store_part(checkpoint, self._home, self._series, report, name)
        with checkpoint.as_directory() as directory:
            os.listdir(directory)  # It raises if there is none.
            for file in Location(directory).file_names():
                with open(os.path.join(directory, file), "rb") as source:
                    data = None
                    while data is None or len(data) == CHUNK:
                        self._link.ask(PutChunk(report, file, data := source.read(CHUNK)))
        part: Part = self._link.ask(FinishPart(report, name))
        return part

    def within_reach(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint, or a local copy, which lasts until another one is asked for."""
        is_in_storage = checkpoint._location.parent.path == self._home.path
        is_hidden = self.is_relayed and (is_in_storage or not _exists(checkpoint))
        if not is_hidden and checkpoint != self._hidden:
            return checkpoint
        with self._one_download:
            if not self._downloaded or self._downloaded[0] != checkpoint:
                self._downloaded = checkpoint, self._download(checkpoint)
            return self._downloaded[1]

    def _download(self, checkpoint: Checkpoint) -> Checkpoint:
        discard_downloads(self._series, self._rank)
        os.mkdir(root := _downloads(self._series, self._rank), 0o700)
        os.mkdir(directory := os.path.join(root, checkpoint._location.name))
        for file in self._link.ask(ListFiles(checkpoint)):
            path = os.path.join(directory, file)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with files.naming(path), open(path, "wb") as target:
                while target.write(self._link.ask(GetChunk(checkpoint, file, target.tell()))):
                    pass
        return Checkpoint(directory)


def _is_reachable(marker: Location, is_new: bool) -> bool:
    """Whether this worker sees the driver's storage.

    That a path exists proves nothing, since each host may have a /home of its own. So this looks
    for the driver's marker.
    """
    try:
        if marker.is_remote:
            return marker.exists()
        is_seen = marker.appears() if is_new else marker.exists()
        return is_seen and os.access(marker.parent.path, os.W_OK)
    except Exception:  # Such as missing credentials. Each kind of storage has errors of its own.
        return False


def _exists(checkpoint: Checkpoint) -> bool:
    try:
        return checkpoint._location.exists()
    except Exception:
        return False
