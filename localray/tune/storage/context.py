"""Where an experiment lives."""

from __future__ import annotations

import hashlib
import os
import tempfile

from localray.tune import files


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

    @classmethod
    def at(cls, experiment_path: str | os.PathLike[str]) -> StorageContext:
        return cls(*os.path.split(files.resolve(experiment_path)))
