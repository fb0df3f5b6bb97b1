"""The few operations that storage needs, on a local disk, through pyarrow and through fsspec."""

from __future__ import annotations

import contextlib
import io
import os
from typing import IO, Any, Protocol

from localray.filesystems import files, uris

_CHUNK = 16 << 20  # Each read from an object store is a request.


class Store(Protocol):
    """Paths are taken literally, never as patterns."""

    name: str  # It tells the kinds of store apart, and is the same in every process.
    parallel_transfers: int

    def exists(self, path: str) -> bool: ...

    def children(self, directory: str) -> list[str]:
        """The paths of the files and directories that are directly in a directory."""

    def descendants(self, directory: str) -> list[str]:
        """The paths of the files at any depth, or none if there is no such directory."""

    def read(self, path: str) -> bytes: ...

    def write(self, path: str, data: bytes) -> None: ...

    def download(self, path: str, local: str) -> None: ...

    def upload(self, local: str, path: str) -> None: ...

    def remove(self, path: str) -> None:
        """A file or a whole directory, if it is there."""


class LocalStore:
    name = "local"
    parallel_transfers = 1

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def children(self, directory: str) -> list[str]:
        return [os.path.join(directory, name) for name in os.listdir(directory)]

    def descendants(self, directory: str) -> list[str]:
        walk = os.walk(directory, followlinks=True)
        return [os.path.join(parent, name) for parent, _, names in walk for name in names]

    def read(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def write(self, path: str, data: bytes) -> None:
        files.write(path, data)

    def download(self, path: str, local: str) -> None:
        import shutil

        shutil.copy2(path, local)

    def upload(self, local: str, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self.download(local, path)

    def remove(self, path: str) -> None:
        files.remove(path)


class ArrowStore:
    def __init__(self, system: Any) -> None:
        import pyarrow.fs

        self._fs, self._system = pyarrow.fs, system
        root = ""
        while isinstance(system, pyarrow.fs.SubTreeFileSystem):
            system, root = system.base_fs, system.base_path + root
        self.name = f"{system.type_name}:{root}"
        self._has_directories = system.type_name not in ("s3", "gcs")
        self.parallel_transfers = 1 if self._has_directories else 8

    def exists(self, path: str) -> bool:
        return bool(self._system.get_file_info(path).type != self._fs.FileType.NotFound)

    def children(self, directory: str) -> list[str]:
        return [info.path for info in self._list(directory, recursive=False)]

    def descendants(self, directory: str) -> list[str]:
        return [info.path for info in self._list(directory, recursive=True) if info.is_file]

    def read(self, path: str) -> bytes:
        with self._system.open_input_file(path) as file:
            return bytes(file.read())

    def write(self, path: str, data: bytes) -> None:
        self._put(io.BytesIO(data), path)

    def download(self, path: str, local: str) -> None:
        with self._system.open_input_file(path) as source, open(local, "wb") as target:
            _copy(source, target)

    def upload(self, local: str, path: str) -> None:
        with open(local, "rb") as source:
            self._put(source, path)

    def remove(self, path: str) -> None:
        kind = self._system.get_file_info(path).type
        if kind == self._fs.FileType.Directory:
            self._system.delete_dir(path)
        elif kind != self._fs.FileType.NotFound:
            self._system.delete_file(path)

    def _list(self, directory: str, *, recursive: bool) -> Any:
        selector = self._fs.FileSelector(directory, allow_not_found=True, recursive=recursive)
        return self._system.get_file_info(selector)

    def _put(self, source: IO[bytes], path: str) -> None:
        # An object appears whole by itself. To make its directories would take rights to the
        # whole bucket, which a policy that is limited to a prefix does not give.
        first = files.partial_name(path) if self._has_directories else path
        if self._has_directories:
            self._system.create_dir(os.path.dirname(path))
        # By default pyarrow would compress a file whose name ends in .gz once more.
        with self._system.open_output_stream(first, compression=None) as target:
            _copy(source, target)
        if first != path:
            self._system.move(first, path)


class FsspecStore:
    parallel_transfers = 1  # Some, such as FTP, have only one connection.

    def __init__(self, system: Any) -> None:
        self._system = system
        self.name = type(system).__name__
        system.invalidate_cache()  # Other processes write there too.

    def exists(self, path: str) -> bool:
        return bool(self._system.exists(path))

    def children(self, directory: str) -> list[str]:
        return list(self._system.ls(directory, detail=False))

    def descendants(self, directory: str) -> list[str]:
        return list(self._system.find(directory))

    def read(self, path: str) -> bytes:
        return bytes(self._system.cat_file(path))

    def write(self, path: str, data: bytes) -> None:
        with files.scratch_directory() as directory:
            files.write(local := f"{directory}/data", data)
            self.upload(local, path)

    def download(self, path: str, local: str) -> None:
        self._system.get_file(path, local)

    def upload(self, local: str, path: str) -> None:
        # Directories are made only after a failure, because s3fs would try to create the bucket.
        try:
            self._system.put_file(local, path)
        except Exception:  # Each file system has its own error for a missing directory.
            self._system.makedirs(os.path.dirname(path), exist_ok=True)
            self._system.put_file(local, path)

    def remove(self, path: str) -> None:
        """File by file, because fsspec's `rm` takes the brackets in a name for a pattern."""
        found = self._system.find(path, withdirs=True)
        for each in sorted({path, *found}, reverse=True):  # A directory comes after its content.
            if self._system.isfile(each):
                self._system.rm_file(each)
            elif self._system.exists(each):
                with contextlib.suppress(OSError):  # An object store has none to remove.
                    self._system.rmdir(each)


def store_for(system: Any) -> Store:
    return FsspecStore(system) if uris.is_fsspec(system) else ArrowStore(system)


def _copy(source: IO[bytes], target: IO[bytes]) -> None:
    while chunk := source.read(_CHUNK):
        target.write(chunk)
