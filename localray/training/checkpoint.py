"""A directory of saved state."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from localray.core.text import without_credentials
from localray.filesystems import files
from localray.filesystems.location import Location
from localray.filesystems.uris import check_filesystem

_METADATA = ".metadata.json"


class Checkpoint:
    """Refers to a directory: local, at a URI, or within a `filesystem` of pyarrow or fsspec.

    Reporting it copies it to the trial's storage.
    """

    def __init__(self, path: str | os.PathLike[str], filesystem: Any = None) -> None:
        check_filesystem(filesystem, "filesystem")
        self.path = Location.of(path, filesystem).path
        self.filesystem = filesystem

    @property
    def filesystem(self) -> Any:
        """The file system that `path` is within, or None if it is a URI."""
        return vars(self).get("filesystem") or self._location.public_filesystem

    @filesystem.setter
    def filesystem(self, filesystem: Any) -> None:
        vars(self)["filesystem"] = filesystem  # Stored pickles have it by this name, if at all.

    @property
    def _location(self) -> Location:
        return Location.of(self.path, vars(self).get("filesystem"))

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """Refer to a directory. Nothing is copied yet."""
        return cls(path)

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the content to `path`, or to a new temporary directory, and return that."""
        target = files.temporary_directory() if path is None else os.fspath(path)
        if Location.of(target) != self._location:
            self._location.download_directory(target)
        return target

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """A local directory with the content, to be read but not changed."""
        if not self._location.is_remote:
            yield self.path
            return
        with files.scratch_directory() as directory:
            yield self.to_directory(directory)

    def get_metadata(self) -> dict[str, Any]:
        """What `set_metadata` has stored, or an empty dict."""
        try:
            return dict(json.loads((self._location / _METADATA).read()))
        except FileNotFoundError:
            return {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Store a dict as JSON in the checkpoint's directory, in place of any earlier one."""
        (self._location / _METADATA).write(json.dumps(metadata).encode())

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        """Add these keys to the stored metadata."""
        self.set_metadata({**self.get_metadata(), **metadata})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(path={without_credentials(self.path)})"

    def __fspath__(self) -> str:
        raise TypeError(
            "A Checkpoint is not a path, because it may be remote. Use its as_directory() or "
            "to_directory()."
        )
