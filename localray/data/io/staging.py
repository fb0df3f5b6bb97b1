"""Makes the files of a write appear together, and only once all of them are whole.

Tasks write to a hidden directory within the destination, each attempt under names of its own. The
driver moves into place only the files of the attempts that have reported, so a retry leaves no
duplicate. What a write replaces is deleted last, so the pipeline can read it until then.

    out/_localray-<write>/<attempt>-<n>     a file that waits
    out/_localray-resume/<key>.json         with resume=True: the files of a finished part
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs

from localray.data.io import paths

PREFIX = "_localray-"
_WITHOUT_DIRECTORIES = ("s3", "gcs")


class Staged(NamedTuple):
    name: str  # Within the hidden directory.
    destination: str  # Within the write's own.


class Attempt:
    """The files of one run of one task."""

    def __init__(self, root: str, directory: str) -> None:
        self._root = root
        self._directory = directory
        self._id = uuid.uuid4().hex
        self.files: list[Staged] = []

    def stage(self, path: str) -> str:
        """Where to write the file that is to be at `path`."""
        destination = posixpath.relpath(posixpath.join("/", path), posixpath.join("/", self._root))
        if destination.split("/")[0] in (".", ".."):
            raise ValueError(f"A file's name must lead into {self._root}, but leads to {path}.")
        self.files.append(Staged(f"{self._id}-{len(self.files)}", destination))
        return f"{self._directory}/{self.files[-1].name}"


class Staging:
    """The driver's side of one write."""

    def __init__(self, system: pa.fs.FileSystem, root: str, *, is_resumable: bool) -> None:
        self.system = system
        self.root = root
        # Names that begin with the time put appended files after the earlier ones.
        self.write_uuid = f"{time.time_ns():016x}{os.urandom(8).hex()}"
        self.directory = f"{root}/{PREFIX}{'resume' if is_resumable else self.write_uuid}"
        self._replaced: set[tuple[str, int, int]] | None = None
        self._is_new = False

    def is_taken(self) -> bool:
        """Whether the destination exists, other than as what an unfinished write has left."""
        info = self.system.get_file_info(self.root)
        if info.is_file:
            raise ValueError(f"{self.root} is a file, but a Dataset is written as a directory.")
        if info.type == pa.fs.FileType.NotFound:
            self._is_new = True
            return False
        inside = self.system.get_file_info(pa.fs.FileSelector(self.root))
        return not inside or not all(each.base_name.startswith(PREFIX) for each in inside)

    def begin(self, *, may_create: bool, is_replacing: bool) -> None:
        if self._is_new and not may_create and self._has_directories:
            raise FileNotFoundError(f"There is no directory {self.root}, and try_create_dir=False.")
        if is_replacing:
            self._replaced = {_version(info) for info in self._contents() if info.is_file}
        self._create(self.directory)

    def commit(self, files: Sequence[Staged]) -> None:
        counts = Counter(file.destination for file in files)
        for name in (name for name, count in counts.items() if count > 1):
            raise ValueError(
                f"Several files of this write are named {name!r}. Its filename_provider must give "
                "each a name of its own, for example with the task's index."
            )
        for directory in {posixpath.dirname(name) for name in counts} - {""}:
            self._create(f"{self.root}/{directory}")
        self._move([file for file in files if file.name])
        if self._replaced is not None:
            self._delete_replaced({f"{self.root}/{name}" for name in counts})
        self.discard()

    def discard(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.system.get_file_info(self.directory).type == pa.fs.FileType.Directory:
                self.system.delete_dir(self.directory)
        if self._is_new and "/" in self.root:  # Without a slash it is a bucket.
            self._delete_if_empty(self.root)

    @property
    def _has_directories(self) -> bool:
        return self.system.type_name not in _WITHOUT_DIRECTORIES

    def _create(self, directory: str) -> None:
        if self._has_directories:
            self.system.create_dir(directory, recursive=True)

    def _move(self, files: Sequence[Staged]) -> None:
        """If one cannot be moved, the others go back."""
        moved: list[tuple[str, str]] = []

        def move(file: Staged) -> None:
            source, target = f"{self.directory}/{file.name}", f"{self.root}/{file.destination}"
            try:
                self.system.move(source, target)
            except FileNotFoundError:
                raise FileNotFoundError(
                    f"A task wrote {source}, but it is not there on {os.uname().nodename}. On a "
                    "cluster, every node must see the directory at that path."
                ) from None
            moved.append((target, source))

        try:
            paths.each(self.system, move, files)
        except BaseException:
            with contextlib.suppress(OSError):
                paths.each(self.system, lambda pair: self.system.move(*pair), moved)
            raise

    def _contents(self) -> list[Any]:
        selector = pa.fs.FileSelector(self.root, recursive=True, allow_not_found=True)
        inside = self.system.get_file_info(selector)
        return [info for info in inside if not f"{info.path}/".startswith(f"{self.directory}/")]

    def _delete_replaced(self, new: set[str]) -> None:
        assert self._replaced is not None
        if self.system.type_name == "local":
            self._unlink_directories(new)
        contents = self._contents()
        old = [i.path for i in contents if _version(i) in self._replaced and i.path not in new]
        paths.each(self.system, self.system.delete_file, old)
        for directory in sorted((i.path for i in contents if not i.is_file), reverse=True):
            self._delete_if_empty(directory)

    def _unlink_directories(self, new: set[str]) -> None:
        """A link to a directory is removed as a link. The files that it leads to are not ours."""
        for parent, names, _ in os.walk(self.root):
            for link in filter(os.path.islink, (f"{parent}/{name}" for name in names)):
                if not any(path.startswith(f"{link}/") for path in new):
                    os.unlink(link)

    def _delete_if_empty(self, directory: str) -> None:
        with contextlib.suppress(OSError):
            if self.system.type_name == "local":
                os.rmdir(directory)  # Unlike Arrow's, it spares a file that has just arrived.
            elif not self.system.get_file_info(pa.fs.FileSelector(directory)):
                self.system.delete_dir(directory)


def _version(info: Any) -> tuple[str, int, int]:
    return info.path, info.size, info.mtime_ns
