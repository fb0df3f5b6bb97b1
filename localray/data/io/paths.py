"""Finds the files that paths, URIs and patterns stand for."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs

from localray.core.text import without_credentials
from localray.data import http
from localray.filesystems import uris
from localray.util.portability import note_unportable

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_URL_STARTS = ("http://", "https://")
_WILDCARD = re.compile(r"[*?\[]")
_CODECS = {".br": "brotli", ".bz2": "bz2", ".gz": "gzip", ".lz4": "lz4", ".zst": "zstd"}
_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class File:
    system: pa.fs.FileSystem
    path: str
    size: int
    modified: int | None = None

    @property
    def is_url(self) -> bool:
        return self.path.startswith(_URL_STARTS)

    @property
    def bare_path(self) -> str:
        """The path, without the query of a URL."""
        return self.path.partition("?")[0] if self.is_url else self.path

    @property
    def shown_path(self) -> str:
        """For messages, since a URL may have a password or a signature."""
        return without_credentials(self.path)

    @property
    def compression(self) -> str | None:
        return compression_of(self.bare_path)

    def open(self, *, seekable: bool = False, **stream_options: Any) -> pa.NativeFile:
        try:
            if seekable:
                return self.system.open_input_file(self.path)
            options = {"compression": self.compression, **stream_options}
            return self.system.open_input_stream(self.path, **options)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.shown_path} was there when the Dataset was made, but is not now, on "
                f"{os.uname().nodename}. On a cluster, every node must see it at that path."
            ) from None


def find(
    paths: Paths, system: Any, extensions: str | Sequence[str] | None, ignore_missing: bool
) -> list[File]:
    """The files in the order given, and by name within a directory or a pattern."""
    endings = [extensions] if isinstance(extensions, str) else extensions
    suffixes = tuple(f".{ending.lower().lstrip('.')}" for ending in endings or ()) or ("",)
    locator = Locator(system)
    places = [locator.locate(path) for path in listed(paths)]

    def expand(place: tuple[pa.fs.FileSystem, str]) -> list[File]:
        within, path = place
        found = _expand(within, path, suffixes)
        if found is None and not ignore_missing:
            pattern = ", and nothing matches it as a pattern" if _WILDCARD.search(path) else ""
            shown = without_credentials(path)
            raise FileNotFoundError(f"There is no file or directory {shown}{pattern}.")
        # A web server may not tell the size.
        return [File(within, info.path, info.size or 0, info.mtime_ns) for info in found or ()]

    groups = each(places[0][0], expand, places) if places else []
    if not (files := [file for group in groups for file in group]):
        which = f" with file_extensions={list(endings)}. None takes any name" if endings else ""
        raise ValueError(f"No input files were found in {without_credentials(repr(paths))}{which}.")
    return files


def compression_of(path: str) -> str | None:
    return _CODECS.get(os.path.splitext(path)[1].lower())


def listed(paths: Paths) -> Sequence[Path]:
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(several, list | tuple) or not all(
        isinstance(path, str | os.PathLike) for path in several
    ):
        raise TypeError(f"paths must be a path or a list of paths, but got {paths!r}.")
    return several


def each(
    system: pa.fs.FileSystem, function: Callable[[_Item], _Result], items: Sequence[_Item]
) -> list[_Result]:
    """Maps a function that waits for `system`, with several requests at once if that is remote."""
    if len(items) < 2 or system.type_name == "local":
        return list(map(function, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return list(threads.map(function, items))


class Locator:
    """Turns a path or a URI into a file system of pyarrow's and a path within it."""

    def __init__(self, system: Any = None) -> None:
        uris.check_filesystem(system, "filesystem")
        self._system = system
        self._local = pa.fs.LocalFileSystem()
        # Files share the wrapper of an fsspec file system, so that a task pickles it only once.
        self._wrappers: dict[int, pa.fs.FileSystem] = {}

    def locate(self, given: Path) -> tuple[pa.fs.FileSystem, str]:
        path, system = os.fspath(given), self._system
        scheme, _, inner = path.partition("://") if uris.is_uri(path) else ("", "", path)
        if uris.is_local_disk(system) or (system is None and scheme in ("", "file", "local")):
            # The path is made absolute, because workers and trials run in other directories.
            return system or self._local, os.path.abspath(os.path.expanduser(inner))
        if system is not None:
            inner = uris.path_within(system, path)
        elif path.startswith(_URL_STARTS):
            return http.file_system(), path
        else:
            system, inner = uris.resolve(path, extra="data", unescape=True)
        if not uris.is_fsspec(system):
            return system, inner.rstrip("/") or inner
        if id(system) not in self._wrappers:
            self._wrappers[id(system)] = pa.fs.PyFileSystem(pa.fs.FSSpecHandler(system))
        return self._wrappers[id(system)], inner


def _expand(system: pa.fs.FileSystem, path: str, suffixes: tuple[str, ...]) -> list[Any] | None:
    """The infos of the files at a path, or None if nothing is there."""
    info = system.get_file_info(path)
    if info.is_file:
        return [info]
    if info.type == pa.fs.FileType.Directory:
        return [file for file in _below(system, path) if _is_wanted(file, suffixes)]
    if path.startswith(_URL_STARTS) or not _WILDCARD.search(path):
        return None
    names = path.split("/")
    first = next(index for index, name in enumerate(names) if _WILDCARD.search(name))
    start = "/".join(names[:first]) or ("/" if first else "")
    found = {}
    for match in _matches(system, start, names[first:]):
        if not match.is_file:
            inside = _below(system, match.path)
            found.update({file.path: file for file in inside if _is_wanted(file, suffixes)})
        elif not path.endswith("*") or _is_wanted(match, suffixes):
            found[match.path] = match
    note_unportable("Ray lacks patterns in the paths to read. Pass a list of the files.")
    return [found[name] for name in sorted(found)] or None


def _matches(system: pa.fs.FileSystem, directory: str, names: list[str]) -> Iterator[Any]:
    name, *rest = names
    children = system.get_file_info(pa.fs.FileSelector(directory, allow_not_found=True))
    visible = [child for child in children if not _is_hidden(child.base_name)]
    if name == "**" and rest:
        yield from _matches(system, directory, rest)
        chosen, rest = visible, names
    else:
        # A name that exists is itself, though it may look like a pattern: "reports [2024]".
        chosen = [child for child in children if child.base_name == name] or [
            child
            for child in (children if _is_hidden(name) else visible)
            if fnmatch.fnmatchcase(child.base_name, name)
        ]
    for child in chosen:
        if not rest:
            yield child
        elif child.type == pa.fs.FileType.Directory:
            yield from _matches(system, child.path, rest)


def _below(system: pa.fs.FileSystem, directory: str) -> list[Any]:
    inside = system.get_file_info(pa.fs.FileSelector(directory, recursive=True))
    return [
        info
        for info in sorted(inside, key=lambda info: info.path)
        if info.is_file and not any(map(_is_hidden, info.path.removeprefix(directory).split("/")))
    ]


def _is_wanted(info: Any, suffixes: tuple[str, ...]) -> bool:
    return bool(info.path.lower().endswith(suffixes))


def _is_hidden(name: str) -> bool:
    """Tools leave `_SUCCESS` and `.ipynb_checkpoints` beside the data, but `_id=3` holds rows."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)
