"""Finds the files that paths stand for, and reads them in pieces of about a block."""

from __future__ import annotations

import math
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.fs

from localray.data import http
from localray.data.blocks import Block
from localray.data.compute import Compute
from localray.data.sources import Read

Path = str | os.PathLike[str]

_URL_STARTS = ("http://", "https://")
# What a key may contain, but a URI may not. A valid escape such as %20 keeps its meaning.
_UNESCAPED = re.compile(r"[^-\w.~/:?@!$&'()*+,;=%]|%(?![0-9A-Fa-f]{2})", re.ASCII)


@dataclass(frozen=True)
class File:
    system: pa.fs.FileSystem
    path: str
    size: int

    def open(self, *, seekable: bool = False, **stream_options: Any) -> pa.NativeFile:
        try:
            if seekable:
                return self.system.open_input_file(self.path)
            return self.system.open_input_stream(self.path, **stream_options)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.path} was there when the Dataset was made, but is not now, on "
                f"{os.uname().nodename}. On a cluster, every node must see it at that path."
            ) from None


class Format(Protocol):
    def pieces(self, file: File) -> int:
        """About how many blocks the file makes. With 1 it is left to a single task."""

    def reads(self, file: File) -> Iterator[Read]:
        """This runs in the consumer, and is drawn from only as blocks are needed."""

    def finish(self, block: Block) -> Block:
        """Called once the columns from the path have been added."""


@dataclass
class FileReader:
    name: str
    compute: Compute
    num_blocks: int | None
    format: Format
    partitioned: bool
    include_paths: bool
    files: list[File]
    rows: int | None = None

    def plan(self, num_blocks: int) -> tuple[Iterator[Read], int]:
        reads = (
            partial(_complete, read, self._constants(file), self.format)
            for file in self.files
            for read in self.format.reads(file)
        )
        return reads, math.ceil(num_blocks / sum(map(self.format.pieces, self.files)))

    def _constants(self, file: File) -> dict[str, str]:
        path = file.path.partition("?")[0] if file.path.startswith(_URL_STARTS) else file.path
        directories = path.split("/")[:-1] if self.partitioned else []
        pairs = (name.split("=") for name in directories if name.count("=") == 1)
        constants = {key: urllib.parse.unquote(value) for key, value in pairs if key}
        return {**constants, "path": file.path} if self.include_paths else constants


def find(
    paths: Path | Sequence[Path],
    system: Any,
    extensions: str | Sequence[str] | None,
    ignore_missing: bool,
) -> list[File]:
    """In the order given, and within a directory by name."""
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(listed, list | tuple) or not all(
        isinstance(path, str | os.PathLike) for path in listed
    ):
        raise TypeError(f"paths must be a path or a list of paths, but got {paths!r}.")
    endings = [extensions] if isinstance(extensions, str) else extensions
    suffixes = tuple(f".{ending.lower().lstrip('.')}" for ending in endings or ()) or ("",)
    files = []
    for given in listed:
        within, path = _locate(os.fspath(given), system)
        info = within.get_file_info(path)
        if info.type == pa.fs.FileType.Directory:
            inside = within.get_file_info(pa.fs.FileSelector(path, recursive=True))
            files += [
                File(within, each.path, each.size)
                for each in sorted(inside, key=lambda each: each.path)
                if each.is_file
                and each.path.lower().endswith(suffixes)
                and not _is_hidden(each.path.removeprefix(path))
            ]
        elif info.is_file:
            files.append(File(within, path, info.size or 0))  # A web server may not tell.
        elif not ignore_missing:
            hint = " Patterns are not expanded: pass sorted(glob.glob(...))." if "*" in path else ""
            raise FileNotFoundError(f"There is no file or directory {path}.{hint}")
    if not files:
        which = f" with file_extensions={endings}" if endings else ""
        raise ValueError(f"No input files were found in {paths!r}{which}.")
    return files


def _locate(path: str, system: Any) -> tuple[pa.fs.FileSystem, str]:
    if system is not None and not isinstance(system, pa.fs.FileSystem):
        if not hasattr(system, "_strip_protocol"):
            raise TypeError(f"filesystem must be one of pyarrow or fsspec, but got {system!r}.")
        return pa.fs.PyFileSystem(pa.fs.FSSpecHandler(system)), system._strip_protocol(path)
    scheme, _, inner = path.partition("://") if "://" in path else ("", "", path)
    if isinstance(system, pa.fs.LocalFileSystem) or (
        system is None and scheme in ("", "file", "local")
    ):
        # Absolute, because workers and trials run in other directories.
        return system or pa.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(inner))
    if system is not None:
        return system, inner
    if path.startswith(_URL_STARTS):
        return http.file_system(), path
    host, slash, key = inner.partition("/")
    key = _UNESCAPED.sub(lambda match: urllib.parse.quote(match[0]), key)
    try:
        system, inner = pa.fs.FileSystem.from_uri(f"{scheme}://{host}{slash}{key}")
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"pyarrow cannot open {path} ({error}). Pass an fsspec file system as filesystem."
        ) from None
    return system, inner


def _is_hidden(relative: str) -> bool:
    """Such as `_SUCCESS` and `.ipynb_checkpoints`, which tools leave beside the data."""
    return any(name.startswith((".", "_")) for name in relative.split("/"))


def _complete(read: Read, constants: dict[str, str], format: Format) -> Block:
    block = read()
    for name, value in constants.items():
        if name not in block.column_names:
            block = block.append_column(name, pa.repeat(value, block.num_rows))
    return format.finish(block)
