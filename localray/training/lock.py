"""Keeps a second run out of a directory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from localray.filesystems import files
from localray.training.errors import TuneError

LOCK_NAME = ".lock"  # Every release takes this file's lock, so that they exclude each other.
_WAIT = 0.2  # Seconds. filelock takes over a dead process's marker only at its second try.


@contextlib.contextmanager
def locked(directory: str, subject: str) -> Iterator[None]:
    """`subject` is what the error says is in use."""
    import filelock

    path = f"{directory}/{LOCK_NAME}"
    holder = f"{path}-holder"  # The lock's own content is filelock's.
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=_WAIT)
    except filelock.Timeout:
        raise TuneError(
            f"{subject} is in use by another run{_described(holder)}. Wait for that to end, or "
            f"choose another name. If you are sure that it has ended, delete {path}."
        ) from None
    try:
        files.write(holder, f"pid {os.getpid()} on {os.uname().nodename}".encode())
        yield
    finally:
        try:
            files.remove(holder)
        finally:
            lock.release()


def _described(holder: str) -> str:
    try:
        return f" ({Path(holder).read_text()})"
    except OSError:
        return ""
