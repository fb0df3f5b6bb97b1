"""A file or directory: on a local disk, at a URI, or in a file system that the user has made."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from localray.core.optional import require
from localray.core.text import without_credentials
from localray.filesystems import files, outages, uris
from localray.filesystems.stores import LocalStore, Store, store_for

T = TypeVar("T")

_LAG = 2.0  # Seconds that a file may take to show on another host.


@dataclass(frozen=True)
class Location:
    """Make one with `of`, and those in it with `/`. It connects to nothing until it is used."""

    path: str
    filesystem: Any = None

    @classmethod
    def of(cls, path: str | os.PathLike[str] | Location, filesystem: Any = None) -> Location:
        """A location that means the same in another process and working directory."""
        if isinstance(path, Location):
            return path
        uris.check_filesystem(filesystem)
        text = os.fspath(path)
        if filesystem is not None and not uris.is_local_disk(filesystem):
            return cls(text.rstrip("/") or text, filesystem)
        text = text.removeprefix("file://")
        if not uris.is_uri(text):
            return cls(os.path.abspath(os.path.expanduser(text)))
        text, options = uris.split_options(text)
        return cls(uris.with_options(text if text.endswith("://") else text.rstrip("/"), options))

    def __str__(self) -> str:
        """For messages. Only `path` keeps any keys that were written in a URI."""
        return without_credentials(self.path)

    def __truediv__(self, name: str) -> Location:
        return self._changed(lambda path: os.path.join(path, name))

    @property
    def parent(self) -> Location:
        return self._changed(os.path.dirname)

    @property
    def name(self) -> str:
        return os.path.basename(uris.split_options(self.path)[0])

    @property
    def is_remote(self) -> bool:
        return self.filesystem is not None or uris.is_uri(self.path)

    @property
    def identity(self) -> str:
        """Tells equal paths in different kinds of file system apart."""
        return self.path if self.filesystem is None else f"{self._open()[0].name}:{self.path}"

    @property
    def parallel_transfers(self) -> int:
        return self._open()[0].parallel_transfers

    @property
    def public_filesystem(self) -> Any:
        """The file system in which users can open `path`. A URI needs none."""
        if self.is_remote:
            return self.filesystem
        arrow = require("pyarrow.fs", "the `filesystem` of a local path", extra="tune")
        return arrow.LocalFileSystem()

    # Reading

    def exists(self) -> bool:
        return self._use(lambda store, path: store.exists(path))

    def appears(self) -> bool:
        """Whether what another host has just written is here. NFS caches that a name is missing."""
        deadline = time.monotonic() + _LAG
        while not self.exists():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
            ancestor = self.parent
            while not self.is_remote and not os.path.isdir(ancestor.path):
                ancestor = ancestor.parent
            with contextlib.suppress(OSError):
                ancestor.names()  # Listing a directory refreshes what is cached about it.
        return True

    def names(self) -> list[str]:
        """What is directly in this directory, sorted. Empty if there is no such directory."""
        try:
            paths = self._use(lambda store, path: store.children(path))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(os.path.basename(path.rstrip("/")) for path in paths)

    def file_names(self) -> list[str]:
        """The files at any depth, relative to this directory."""

        def find(store: Store, root: str) -> list[str]:
            found = (path for path in store.descendants(root) if not path.endswith("/"))
            return [os.path.relpath(f"/{path}", f"/{root}") for path in found]

        # A key may have ".." in it, which in a local copy would lead out of the directory.
        return [name for name in self._use(find) if name.partition("/")[0] not in (".", "..")]

    def read(self) -> bytes:
        return self._use(lambda store, path: store.read(path))

    def download_file(self, local: str) -> None:
        os.makedirs(os.path.dirname(local), exist_ok=True)
        with files.naming(local), files.replacing(local) as partial:
            self._use(lambda store, path: store.download(path, partial))

    def download_directory(self, local: str) -> None:
        """Copy what is in this directory into a local one."""
        if not self.is_remote:
            import shutil

            shutil.copytree(self.path, local, dirs_exist_ok=True)
            return
        if not (names := self.file_names()) and not self.exists():
            raise FileNotFoundError(f"There is nothing at {self}.")
        os.makedirs(local, exist_ok=True)
        for name in names:
            (self / name).download_file(os.path.join(local, name))

    # Writing

    def write(self, data: bytes) -> None:
        self._use(lambda store, path: store.write(path, data))

    def upload_file(self, local: str) -> None:
        self._use(lambda store, path: store.upload(local, path))

    def upload_directory(self, local: str) -> None:
        """Copy what is in a local directory into this one."""
        for name in Location.of(local).file_names():
            (self / name).upload_file(os.path.join(local, name))

    def remove(self) -> None:
        """A file or a whole directory, if it is there."""
        self._use(lambda store, path: store.remove(path))

    def _changed(self, change: Callable[[str], str]) -> Location:
        path, options = uris.split_options(self.path)
        return Location(uris.with_options(change(path), options), self.filesystem)

    def _open(self) -> tuple[Store, str]:
        if not self.is_remote:
            return LocalStore(), self.path
        if self.filesystem is None:
            system, path = uris.resolve(self.path, extra="tune")
        else:
            # pyarrow's wrapper of an fsspec file system would take brackets for a pattern.
            system = uris.unwrapped(self.filesystem)
            path = uris.path_within(system, self.path)
        return store_for(system), path

    def _use(self, action: Callable[[Store, str], T]) -> T:
        if self.is_remote and outages.is_patient():
            return outages.outlast(lambda: action(*self._open()), self)
        return action(*self._open())
