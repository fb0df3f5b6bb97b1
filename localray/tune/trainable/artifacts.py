"""Uploads the files that a trial writes on a host where the driver cannot see them."""

from __future__ import annotations

import time

from localray.filesystems.location import Location
from localray.tune.config import SyncConfig
from localray.tune.storage.mirror import Mirror


class ArtifactUploader:
    def __init__(self, directory: str, home: Location, config: SyncConfig) -> None:
        self._mirror = Mirror(directory, home, records=(), private=())
        self._config = config
        self._uploaded_at = time.monotonic()

    def after_step(self, has_checkpoint: bool) -> None:
        is_due = time.monotonic() - self._uploaded_at >= self._config.sync_period
        if is_due or (has_checkpoint and self._config.sync_artifacts_on_checkpoint):
            self.upload()

    def upload(self) -> None:
        self._mirror.push()
        self._uploaded_at = time.monotonic()
