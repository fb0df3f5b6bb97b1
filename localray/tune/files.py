"""Paths that are either local or URIs. Only the latter need fsspec.

Every trial imports this, and most copy no file, so `shutil` is imported where it is used.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from localray.tune.errors import require

_LAG = 2.0  # Seconds that a file may take to show on another host.


def is_uri(path: str) -> bool:
    return "://" in path


def resolve(path: str | os.PathLike[str]) -> str:
    """An absolute path or a URI, which means the same after a trial has changed directory."""
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_uri(text) else os.path.abspath(os.path.expanduser(text))


def filesystem(uri: str) -> tuple[Any, str]:
    """The fsspec file system of a URI, and the path within it."""
    system, path = require("fsspec.core", f"storage at {uri}").url_to_fs(uri)
    system.invalidate_cache()  # Other processes write there too.
    return system, path


def exists(path: str) -> bool:
    if not is_uri(path):
        return os.path.exists(path)
    system, inner = filesystem(path)
    return bool(system.exists(inner))


def appears(path: str) -> bool:
    """Whether what another host has just written is there. NFS caches that a name is missing."""
    deadline = time.monotonic() + _LAG
    while not exists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
        ancestor = os.path.dirname(path)
        while not is_uri(path) and not os.path.isdir(ancestor):
            ancestor = os.path.dirname(ancestor)
        with contextlib.suppress(OSError):
            names_in(ancestor)  # Listing a directory refreshes what is cached about it.
    return True


def names_in(directory: str) -> list[str]:
    """Sorted, and empty if there is no such directory."""
    try:
        if not is_uri(directory):
            return sorted(os.listdir(directory))
        system, inner = filesystem(directory)
        return sorted(os.path.basename(p.rstrip("/")) for p in system.ls(inner, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def read(path: str) -> bytes:
    if is_uri(path):
        system, inner = filesystem(path)
        return bytes(system.cat_file(inner))
    with open(path, "rb") as file:
        return file.read()


def write(path: str, data: bytes, *, sync: bool = False) -> None:
    """Readers see the old content or all of the new. `sync` makes that hold after a power cut."""
    if is_uri(path):
        system, inner = filesystem(path)
        system.makedirs(os.path.dirname(inner), exist_ok=True)
        system.pipe_file(inner, data)
        return
    partial = partial_name(path)
    try:
        with open(partial, "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError:
        remove(partial)
        raise


def partial_name(path: str) -> str:
    """Where a local file or directory is written before it is renamed to `path`."""
    directory, name = os.path.split(path)
    return os.path.join(directory, f".partial-{name}")


def remove(path: str) -> None:
    """A file or a whole directory, if it is there."""
    if is_uri(path):
        system, inner = filesystem(path)
        if system.exists(inner):
            system.rm(inner, recursive=True)
    elif os.path.isdir(path):
        import shutil

        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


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


def download(source: str, local: str) -> None:
    """Copy what is in a directory into a local one."""
    if not is_uri(source):
        import shutil

        shutil.copytree(source, local, dirs_exist_ok=True)
        return
    system, inner = filesystem(source)
    if not system.exists(inner):
        raise FileNotFoundError(f"There is nothing at {source}.")
    for found in system.find(inner):
        target = os.path.join(local, os.path.relpath(found, inner))
        os.makedirs(os.path.dirname(target), exist_ok=True)
        system.get_file(found, target)


def upload(local: str, uri: str) -> None:
    """Copy a local file, or what is in a local directory, to a URI."""
    if os.path.isdir(local):
        for name in os.listdir(local):
            upload(os.path.join(local, name), f"{uri}/{name}")
        return
    system, inner = filesystem(uri)
    system.makedirs(os.path.dirname(inner), exist_ok=True)
    system.put_file(local, inner)
