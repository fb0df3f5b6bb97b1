"""What a node has unpacked or installed, shared by its workers through file locks.

    ENTRY/        each worker that uses the entry has a shared lock on this, until it exits
    ENTRY/lock    held by whoever makes the files
    ENTRY/files/
    ENTRY/done    exists only while the files are whole

The kernel drops a lock with its process, so a maker may be killed at any point.
"""

import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from localray.core import shortages
from localray.transport import directories, processes

UNUSED_KEPT = 10


class Cache:
    def __init__(self, node_directory: bytes) -> None:
        self._root = Path(os.fsdecode(node_directory), "environments")
        self._root.mkdir(exist_ok=True)

    def use(self, key: str, make: Callable[[Path], object]) -> Path:
        """Return the directory that `make` has filled. If `make` fails, this process exits."""
        entry = self._root / hashlib.sha256(key.encode()).hexdigest()[:24]
        claim = None  # It stays open, so the lock lasts until the exit.
        while claim is None:  # Another worker may evict the entry until we have its lock.
            entry.mkdir(exist_ok=True)
            claim = directories.lock(bytes(entry), fcntl.LOCK_SH)
        os.set_inheritable(claim, True)  # The lock must survive if the worker is exec'd.
        os.utime(entry)
        with open(entry / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (entry / "done").exists():
                self._evict()
                _empty(entry)
                # A child process makes the files, so that its imports do not stay in the worker.
                if os.waitpid(processes.fork(partial(_make, make, entry / "files")), 0)[1]:
                    _empty(entry)
                    os._exit(1)  # The reason is on our stderr, for control to pass on.
                (entry / "done").touch()
        return entry / "files"

    def _evict(self) -> None:
        unused = 0
        for entry in newest_first(self._root.iterdir()):
            if claim := directories.lock(bytes(entry), fcntl.LOCK_EX | fcntl.LOCK_NB):
                if not (entry / "done").exists() or (unused := unused + 1) > UNUSED_KEPT:
                    _empty(entry)
                    shutil.rmtree(entry, ignore_errors=True)
                os.close(claim)


def newest_first(paths: Iterable[Path]) -> list[Path]:
    """Those that another worker deletes meanwhile are left out."""
    times = {}
    for path in paths:
        with suppress(FileNotFoundError):
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def _empty(entry: Path) -> None:
    (entry / "done").unlink(missing_ok=True)
    shutil.rmtree(entry / "files", ignore_errors=True)


def _make(make: Callable[[Path], object], directory: Path) -> None:
    try:
        directory.mkdir()
        make(directory)
    except (OSError, ValueError) as error:
        # A traceback would crowd out the cause.
        print(shortages.cause(error, bytes(directory)) or error, file=sys.stderr, flush=True)
        os._exit(1)
