"""Carries checkpoints between the storage and workers that cannot reach it, a chunk at a time."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from localray.filesystems import files
from localray.filesystems.location import Location
from localray.train import messages as m
from localray.train.execution.directory import RunDirectory
from localray.train.worker.transfers import store_part
from localray.training.checkpoint import Checkpoint
from localray.training.shelf import checkpoint_name

_COPIES_KEPT = 2  # Local copies of remote checkpoints.


class Relay:
    """Moves checkpoints for those workers of one gang that cannot reach the storage."""

    def __init__(self, directory: RunDirectory, series: str) -> None:
        self._directory, self._series = directory, series
        self._incoming: dict[tuple[int, int], str] = {}  # A directory for each rank and report.
        self._copies: dict[Checkpoint, str] = {}

    def answer(self, rank: int, question: m.RelayQuestion) -> Any:
        match question:
            case m.PutChunk(report, name, data):
                path = os.path.join(self._draft(rank, report), name)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with files.naming(path), open(path, "ab") as target:
                    return target.write(data)
            case m.FinishPart(report, directory_name):
                return self._finish(rank, report, directory_name)
            case m.ListFiles(checkpoint):
                os.listdir(directory := self._local(checkpoint))  # It raises if there is none.
                return Location(directory).file_names()
            case m.GetChunk(checkpoint, name, offset):
                with open(os.path.join(self._local(checkpoint), name), "rb") as source:
                    source.seek(offset)
                    return source.read(m.CHUNK)

    def close(self) -> None:
        for directory in (*self._incoming.values(), *self._copies.values()):
            files.discard(directory)

    def _draft(self, rank: int, report: int) -> str:
        home = self._directory.home
        if (rank, report) not in self._incoming:
            if home.is_remote:
                draft = files.temporary_directory()
            else:
                name = f"{checkpoint_name(report, self._series)}-{rank}"
                os.mkdir(draft := files.partial_name((home / name).path))
            self._incoming[rank, report] = draft
        return self._incoming[rank, report]

    def _finish(self, rank: int, report: int, name: str | None) -> m.Part:
        home, draft = self._directory.home, Checkpoint(self._draft(rank, report))
        part = m.Part(draft, is_draft=True)
        if home.is_remote:
            part = self._directory.patiently(
                lambda: store_part(draft, home, self._series, report, name)
            )
            files.discard(draft.path)
        del self._incoming[rank, report]
        return part

    def _local(self, checkpoint: Checkpoint) -> str:
        if not checkpoint._location.is_remote:
            return checkpoint.path
        if checkpoint not in self._copies:
            if len(self._copies) >= _COPIES_KEPT:
                files.discard(self._copies.pop(next(iter(self._copies))))
            with contextlib.ExitStack() as undo:
                undo.callback(files.discard, copy := files.temporary_directory())
                self._directory.patiently(lambda: checkpoint.to_directory(copy))
                self._copies[checkpoint] = copy
                undo.pop_all()
        return self._copies[checkpoint]
