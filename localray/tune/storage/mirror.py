"""Keeps an experiment at a URI in step with its local staging directory."""

from __future__ import annotations

import os

from localray.tune import files
from localray.tune.storage.context import StorageContext
from localray.tune.storage.reading import snapshot_names
from localray.tune.storage.records import SNAPSHOT_PREFIX


class Mirror:
    def __init__(self, storage: StorageContext) -> None:
        self._local = storage.experiment_driver_staging_path
        self._uri = storage.experiment_path
        self._sent: dict[str, tuple[int, int]] = {}

    def pull(self) -> None:
        """Bring both sides to the latest state, before a run starts."""
        latest = snapshot_names(self._uri)[-1:]
        if latest and latest == snapshot_names(self._local)[-1:]:
            self.push()  # The last run was here and died, so this side knows more.
            return
        self.clear()
        system, root = files.filesystem(self._uri)
        for path in system.find(root):
            name = os.path.relpath(path, root)
            if not any(part.startswith("checkpoint_") for part in name.split("/")[1:-1]):
                os.makedirs(os.path.dirname(f"{self._local}/{name}"), exist_ok=True)
                system.get_file(path, f"{self._local}/{name}")
        self._sent = self._listing()

    def push(self) -> None:
        """Snapshots go last, so that what they refer to is there before them."""
        listing = self._listing()
        for name in sorted(listing, key=lambda name: name.startswith(SNAPSHOT_PREFIX)):
            if self._sent.get(name) != listing[name]:
                try:
                    files.upload(f"{self._local}/{name}", f"{self._uri}/{name}")
                except FileNotFoundError:
                    if os.path.exists(f"{self._local}/{name}"):  # Else a trial has removed it.
                        raise
        self._sent = listing

    def clear(self) -> None:
        for name in files.names_in(self._local):
            if name != ".lock":
                files.remove(f"{self._local}/{name}")

    def _listing(self) -> dict[str, tuple[int, int]]:
        listing = {}
        for directory, _, names in os.walk(self._local):
            for path in (os.path.join(directory, name) for name in names if name != ".lock"):
                try:
                    status = os.stat(path)
                except FileNotFoundError:
                    continue
                listing[os.path.relpath(path, self._local)] = status.st_size, status.st_mtime_ns
        return listing
