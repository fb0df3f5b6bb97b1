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
from collections.abc import Callable
from functools import partial
from pathlib import Path

from localray.transport import processes

UNUSED_KEPT = 10


class Cache:
    def __init__(self, node_directory: bytes) -> None:
        self._root = Path(os.fsdecode(node_directory), "environments")
        self._root.mkdir(exist_ok=True)

    def use(self, key: str, make: Callable[[Path], object]) -> Path:
        """Return the directory that `make` has filled. If `make` fails, this process exits."""
        entry = self._root / hashlib.sha256(key.encode()).hexdigest()[:24]
        entry.mkdir(exist_ok=True)
        claim = os.open(entry, os.O_RDONLY)  # It stays open, so the lock lasts until the exit.
        os.set_inheritable(claim, True)  # The lock must survive if the worker is exec'd.
        fcntl.flock(claim, fcntl.LOCK_SH)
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
        filled = [entry for entry in self._root.iterdir() if (entry / "files").exists()]
        unused = 0
        for entry in sorted(filled, key=os.path.getmtime, reverse=True):
            claim = os.open(entry, os.O_RDONLY)
            try:
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if (unused := unused + 1) > UNUSED_KEPT:
                    _empty(entry)
            except BlockingIOError:
                continue
            finally:
                os.close(claim)


def _empty(entry: Path) -> None:
    (entry / "done").unlink(missing_ok=True)
    shutil.rmtree(entry / "files", ignore_errors=True)


def _make(make: Callable[[Path], object], directory: Path) -> None:
    try:
        directory.mkdir()
        make(directory)
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr, flush=True)  # A traceback would crowd out the cause.
        os._exit(1)
