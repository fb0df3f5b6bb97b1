"""Where an experiment lives."""

from __future__ import annotations

import hashlib
import os
import tempfile

from localray.tune import files
from localray.tune.errors import TuneError


class StorageContext:
    """The directory of an experiment, which may be at a URI.

    The driver appends to files, which object stores cannot do. So for a URI it writes to a
    local staging directory, and a Mirror copies that.
    """

    def __init__(
        self,
        storage_path: str | os.PathLike[str],
        experiment_dir_name: str,
        trial_dir_name: str | None = None,
    ) -> None:
        self.trial_dir_name = trial_dir_name
        self.experiment_path = files.resolve(os.path.join(storage_path, experiment_dir_name))
        self.experiment_dir_name = os.path.basename(self.experiment_path)
        self.is_remote = files.is_uri(self.experiment_path)
        self.experiment_driver_staging_path = self.experiment_path
        if self.is_remote:
            root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
            digest = hashlib.sha256(self.experiment_path.encode()).hexdigest()[:16]
            self.experiment_driver_staging_path = f"{root}/localray-tune-{os.getuid()}-{digest}"

    def make_staging_directory(self) -> str:
        directory = self.experiment_driver_staging_path
        os.makedirs(directory, mode=0o700 if self.is_remote else 0o777, exist_ok=True)
        if self.is_remote and os.lstat(directory).st_uid != os.getuid():
            raise TuneError(
                f"{directory} belongs to another user. Set RAY_TMPDIR to another place."
            )
        return directory

    @classmethod
    def at(cls, experiment_path: str | os.PathLike[str]) -> StorageContext:
        return cls(*os.path.split(files.resolve(experiment_path)))
