"""The life of the local directory through which a run writes to remote storage."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from localray.filesystems import files
from localray.filesystems.location import Location
from localray.training.errors import TuneError
from localray.training.lock import LOCK_NAME
from localray.training.storage_context import StorageContext
from localray.tune.config import SyncConfig
from localray.tune.storage.mirror import Mirror
from localray.tune.storage.reading import snapshot_names
from localray.tune.storage.records import JOURNAL_PREFIX, SNAPSHOT_PREFIX

_logger = logging.getLogger("localray.tune")


@contextlib.contextmanager
def staged(storage: StorageContext, config: SyncConfig | None = None) -> Iterator[Mirror | None]:
    """Yields a mirror to start. The directory is removed only when storage has all that it had."""
    if not storage.is_remote:
        yield None
        return
    local = storage.experiment_driver_staging_path
    records = JOURNAL_PREFIX, SNAPSHOT_PREFIX  # A snapshot names its journal, so it comes second.
    mirror = Mirror(local, storage.location, records=records, private=(LOCK_NAME,), config=config)
    try:
        _catch_up(mirror, Location(local), storage.location)
        try:
            yield mirror
        except Exception:
            try:
                _finish(mirror, storage)
            except TuneError as unsent:  # The run's own error is the one to raise.
                _logger.error("%s", unsent)
            raise
        _finish(mirror, storage)
    except KeyboardInterrupt:
        _logger.warning("What has not been uploaded is in %s. %s", local, storage.how_to_restore())
        raise
    finally:
        mirror.stop()


def _catch_up(mirror: Mirror, local: Location, remote: Location) -> None:
    """Bring both sides to the latest state."""
    latest = snapshot_names(remote)[-1:]
    if latest and latest == snapshot_names(local)[-1:]:
        # The last run was here and did not finish uploading, so this side knows more.
        for name in set(remote.names()).difference(local.names()):
            if name.startswith(JOURNAL_PREFIX):
                mirror.delete_later(remote / name)
        mirror.push()
        return
    for name in local.names():
        if not name.startswith(LOCK_NAME):
            (local / name).remove()
    mirror.pull(lambda name: not _is_in_checkpoint(name) and not name.startswith(LOCK_NAME))


def _is_in_checkpoint(name: str) -> bool:
    return any(part.startswith("checkpoint_") for part in name.split("/")[1:-1])


def _finish(mirror: Mirror, storage: StorageContext) -> None:
    local = storage.experiment_driver_staging_path
    if mirror.is_started:  # Otherwise no trial has run.
        try:
            mirror.finish()
        except Exception as error:  # Each kind of storage has errors of its own.
            raise TuneError(
                f"The last upload to {storage.location} failed ({error}). Nothing is lost: "
                f"the results are in {local}, and a restore on this machine uploads them. "
                f"{storage.how_to_restore()}"
            ) from error
    files.discard(local)
