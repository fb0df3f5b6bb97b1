"""Keeps a second run out of an experiment's directory."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator

from localray.tune.errors import TuneError
from localray.tune.storage.context import StorageContext


@contextlib.contextmanager
def locked(storage: StorageContext) -> Iterator[None]:
    """The system drops the lock when its process dies, so there is never a stale one."""
    directory = storage.make_staging_directory()
    with open(f"{directory}/.lock", "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise TuneError(
                f"{storage.experiment_path} is in use by another run ({file.read() or 'starting'})."
                " Wait for that to end, or choose another name."
            ) from None
        try:
            file.truncate(0)
            file.write(f"pid {os.getpid()} on {os.uname().nodename}")
            file.flush()
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may still have the file open.
