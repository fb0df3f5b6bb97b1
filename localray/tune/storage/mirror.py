"""Keeps a remote directory in step with a local one, from a thread of its own.

Some files are *records*, which refer to the others. The remote directory makes sense at every
moment, because each round of uploading keeps to this order:

1. It reads the records, and notes what has become obsolete by then.
2. It uploads the other files that have changed, which are now at least as new as those records.
3. It uploads the records that it read.
4. It deletes what was obsolete.
"""

from __future__ import annotations

import contextlib
import logging
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from localray.filesystems import files, outages
from localray.filesystems.location import Location
from localray.tune.config import SyncConfig

_logger = logging.getLogger("localray.tune")

_PERIOD = 10.0  # Seconds from the start of one round to the start of the next.
_SHORTEST_PERIOD = 0.1  # Without a pause, the thread would take a core from the trials.
_LAST_TRIES = 60.0  # Seconds for which the last round is tried again.
_LAST_PAUSE = 1.0  # Seconds between those tries.
_STALL = 1800.0  # Seconds that the last round may spend on one file.

_Version = tuple[int, int]  # A file's size and time of change.


class Mirror:
    """`records` has the prefixes of the records' names, in the order in which they are copied.

    Files whose names begin with one of `private` stay local.
    """

    def __init__(
        self,
        local: str,
        remote: Location,
        *,
        records: tuple[str, ...],
        private: tuple[str, ...],
        config: SyncConfig | None = None,
    ) -> None:
        self._period = max(config.sync_period, _SHORTEST_PERIOD) if config else _PERIOD
        self._stall = config.sync_timeout if config else _STALL
        self.records_lock = threading.Lock()  # Hold it while the records disagree with each other.
        self._local, self._remote = local, remote
        self._records, self._private = records, (*private, files.PARTIAL_PREFIX)
        self._sent: dict[str, _Version | None] = {}
        self._obsolete: list[Location] = []
        self._thread = threading.Thread(target=self._run, name="localray-uploads", daemon=True)
        self._ending = threading.Event()
        self._is_stopped = False
        self._failure: BaseException | None = None  # Of the latest round.
        self._progressed_at = 0.0
        self._has_warned_of_deleting = False

    @property
    def is_started(self) -> bool:
        return self._thread.ident is not None

    def pull(self, is_wanted: Callable[[str], bool]) -> None:
        """Fill the local directory. Records come last, so that they vouch for the other files."""

        def download(name: str) -> None:
            (self._remote / name).download_file(f"{self._local}/{name}")

        names = list(filter(is_wanted, self._remote.file_names()))
        records = self._records_among(names)
        self._for_each(set(names).difference(records), download)
        for name in records:
            download(name)
        self._sent.update(self._versions())

    def push(self) -> None:
        """One round, in this thread. It raises what the storage raises."""
        with self.records_lock:
            obsolete = self._obsolete[:]
            current = self._records_among(os.listdir(self._local))
            records = {
                name: (version, Location(f"{self._local}/{name}").read())
                for name in current
                if (version := _version(f"{self._local}/{name}")) != self._sent.get(name)
            }
        versions = self._versions()
        for name in set(self._sent).difference(versions, self._records_among(self._sent)):
            del self._sent[name]
        changed = {name for name, version in versions.items() if version != self._sent.get(name)}
        others = changed.difference(self._records_among(changed))
        self._for_each(others, lambda name: self._upload(name, versions[name]))
        for name, (version, data) in records.items():
            self._check_running()
            (self._remote / name).write(data)
            self._sent[name] = version
        replaced = set(self._records_among(self._sent)).difference(current)
        for name in replaced:
            del self._sent[name]
        kept = self._delete([*obsolete, *(self._remote / name for name in replaced)])
        with self.records_lock:
            self._obsolete[: len(obsolete)] = kept

    def delete_later(self, location: Location) -> None:
        """Delete something remote, once the records as they are now have been uploaded."""
        with self.records_lock:
            self._obsolete.append(location)

    def start(self) -> None:
        """The first round is made at once, so that wrong settings are an error and no outage."""
        self.push()
        self._thread.start()

    def finish(self) -> None:
        """Wait for a last round, and raise its error if that cannot be made."""
        self._progressed_at = time.monotonic()
        self._ending.set()
        self._thread.join(min(_PERIOD, self._stall))
        if self._thread.is_alive():
            _logger.warning("Waiting for the last upload from %s to %s.", self._local, self._remote)
        while self._thread.is_alive():
            if time.monotonic() - self._progressed_at > self._stall:
                raise TimeoutError(f"no file has been uploaded for {self._stall:.0f} s")
            self._thread.join(1)
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        """Start no more transfers. The thread ends with the one that it is in."""
        self._is_stopped = True
        self._ending.set()

    def _run(self) -> None:
        due = time.monotonic() + self._period
        while not self._ending.wait(min(due - time.monotonic(), threading.TIMEOUT_MAX)):
            due = time.monotonic() + self._period
            self._try_round()
        deadline = time.monotonic() + _LAST_TRIES
        while not self._is_stopped and (failure := self._try_round()):
            if time.monotonic() > deadline or not outages.may_pass(failure):
                return
            time.sleep(_LAST_PAUSE)

    def _try_round(self) -> BaseException | None:
        try:
            self.push()
        except BaseException as error:  # If the thread died, `finish` would take that for success.
            if not self._failure and not self._is_stopped:
                _logger.warning(
                    "Cannot upload to %s (%s). The files are kept in %s, and will be tried again.",
                    self._remote,
                    str(error),  # A handler that keeps the record would keep the connection open.
                    self._local,
                )
            self._failure = error
        else:
            if self._failure:
                _logger.warning("Uploads to %s work again.", self._remote)
            self._failure = None
        return self._failure

    def _upload(self, name: str, version: _Version) -> None:
        try:
            (self._remote / name).upload_file(f"{self._local}/{name}")
        except FileNotFoundError:
            if os.path.exists(f"{self._local}/{name}"):  # Otherwise its writer has removed it.
                raise
        else:
            self._sent[name] = version

    def _delete(self, locations: list[Location]) -> list[Location]:
        """Returns those to try again. A failure here loses nothing, so it fails no round."""
        for index, location in enumerate(locations):
            self._check_running()
            try:
                location.remove()
            except Exception as error:
                if not self._has_warned_of_deleting:
                    self._has_warned_of_deleting = True
                    _logger.warning("Cannot delete %s, which is obsolete (%s).", location, error)
                if outages.may_pass(error):
                    return locations[index:]
        return []

    def _for_each(self, names: Iterable[str], transfer: Callable[[str], None]) -> None:
        def checked(name: str) -> None:
            self._check_running()
            transfer(name)
            self._progressed_at = time.monotonic()

        # Python waits for a pool's threads when it exits, so only stores with timeouts get one.
        if (count := self._remote.parallel_transfers) == 1:
            for name in names:
                checked(name)
            return
        with ThreadPoolExecutor(count, "localray-transfers") as pool:
            list(pool.map(checked, names))  # At the first error, `map` cancels the rest.

    def _check_running(self) -> None:
        if self._is_stopped:
            raise InterruptedError("uploading has been stopped")

    def _records_among(self, names: Iterable[str]) -> list[str]:
        at_top = sorted(name for name in names if "/" not in name)
        return [name for prefix in self._records for name in at_top if name.startswith(prefix)]

    def _versions(self) -> dict[str, _Version]:
        versions = {}
        for directory, _, names in os.walk(self._local):
            for name in names:
                path = os.path.join(directory, name)
                if not name.startswith(self._private) and (version := _version(path)):
                    versions[path[len(self._local) + 1 :]] = version
        return versions


def _version(path: str) -> _Version | None:
    """None for a file that has gone, and for a pipe or a socket, which cannot be copied."""
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return status.st_size, status.st_mtime_ns
    return None
