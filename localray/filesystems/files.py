"""Local files.

Every trial imports this, and most copy no file, so `shutil` is imported where it is used.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

PARTIAL_PREFIX = ".partial-"


def partial_name(path: str) -> str:
    """Where a file or directory is written before it is renamed to `path`."""
    directory, name = os.path.split(path)
    return os.path.join(directory, PARTIAL_PREFIX + name)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a name to write to. Readers of `path` see the old content or all of the new."""
    partial = partial_name(path)
    try:
        yield partial
        os.replace(partial, path)
    except BaseException:
        remove(partial)
        raise


def write(path: str, data: bytes, *, sync: bool = False) -> None:
    """Replace a file. With `sync`, it is whole even after a power cut."""
    with naming(path), replacing(path) as partial, open(partial, "wb") as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Add the path to a failed write's error, in which the system leaves it out."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = path
        raise


def remove(path: str) -> None:
    """A file or a whole directory, if it is there."""
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def discard(directory: str) -> None:
    """Remove as much as possible of a directory that another process may still be writing to."""
    import shutil

    shutil.rmtree(directory, ignore_errors=True)


def temporary_directory() -> str:
    import tempfile

    return tempfile.mkdtemp(prefix="checkpoint_")


@contextlib.contextmanager
def scratch_directory() -> Iterator[str]:
    directory = temporary_directory()
    try:
        yield directory
    finally:
        remove(directory)


def append(path: str, data: bytes) -> None:
    """All of `data` or, on a full disk, none of it."""
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    written = 0
    try:
        while written < len(data):
            written += os.write(fd, data[written:])
    except OSError as error:
        if written:
            os.ftruncate(fd, os.fstat(fd).st_size - written)
        error.filename = path
        raise
    finally:
        os.close(fd)


def is_disk_full(error: BaseException) -> bool:
    """By the text, because `shutil` and others wrap the error and lose its number."""
    codes = errno.ENOSPC, errno.EDQUOT
    return isinstance(error, OSError) and any(os.strerror(code) in str(error) for code in codes)
