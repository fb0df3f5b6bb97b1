"""Where an experiment lives."""

from __future__ import annotations

import hashlib
import os
import tempfile
from typing import Any

from localray.filesystems.location import Location
from localray.training.errors import TuneError


class StorageContext:
    """The directory of an experiment, which may be remote.

    The driver appends to files, which object stores cannot do. So for remote storage it writes
    to a local staging directory, and a Mirror copies that.
    """

    storage_filesystem: Any = None  # Stored pickles may lack it.

    def __init__(
        self,
        storage_path: str | os.PathLike[str],
        experiment_dir_name: str,
        trial_dir_name: str | None = None,
        storage_filesystem: Any = None,
    ) -> None:
        joined = Location.of(storage_path, storage_filesystem) / experiment_dir_name
        location = Location.of(joined.path, joined.filesystem)
        self.trial_dir_name = trial_dir_name
        self.experiment_path = location.path
        self.storage_filesystem = location.filesystem
        self.experiment_dir_name = location.name
        self.is_remote = location.is_remote
        self.experiment_driver_staging_path = self.experiment_path
        if self.is_remote:
            root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
            digest = hashlib.sha256(location.identity.encode()).hexdigest()[:16]
            self.experiment_driver_staging_path = f"{root}/localray-tune-{os.getuid()}-{digest}"

    @classmethod
    def at(cls, location: Location) -> StorageContext:
        return cls(location.path, "", storage_filesystem=location.filesystem)

    @property
    def location(self) -> Location:
        return Location(self.experiment_path, self.storage_filesystem)

    @property
    def storage_fs_path(self) -> str:
        return self.location.parent.path

    @property
    def experiment_fs_path(self) -> str:
        return self.experiment_path

    @property
    def trial_fs_path(self) -> str:
        if self.trial_dir_name is None:
            raise RuntimeError("This is the storage of a whole experiment, and not of a trial.")
        return (self.location / self.trial_dir_name).path

    def make_staging_directory(self) -> str:
        directory = self.experiment_driver_staging_path
        os.makedirs(directory, mode=0o700 if self.is_remote else 0o777, exist_ok=True)
        if self.is_remote and os.lstat(directory).st_uid != os.getuid():
            raise TuneError(
                f"{directory} belongs to another user. Set RAY_TMPDIR to another place."
            )
        return directory

    def how_to_restore(self) -> str:
        more = "" if self.storage_filesystem is None else ", storage_filesystem=..."
        return f"To go on: Tuner.restore({str(self.location)!r}, trainable{more}).fit()"
