"""Files that only grow. None stays open, so any number of trials may be paused or running."""

from __future__ import annotations

import os

from localray.filesystems import files

_CHUNK = 1 << 16


def widen(path: str, headings: bytes, count: int) -> None:
    """Give a CSV file `count` more columns, with empty cells. `headings` is their header's line."""
    ending, is_quoted = b"," + headings, False
    with (
        files.naming(path),
        files.replacing(path) as partial,
        open(path, "rb") as old,
        open(partial, "wb") as new,
    ):
        for line in old:
            is_quoted ^= line.count(b'"') % 2 == 1
            if is_quoted:  # This line ends within a cell.
                new.write(line)
            else:
                new.write(line.removesuffix(b"\n") + ending)
                ending = b"," * count + b"\n"


def drop_torn_line(path: str) -> bool:
    """Cut off a last line that a crash left unfinished. Returns whether any line is left."""
    try:
        file = open(path, "r+b")  # noqa: SIM115
    except FileNotFoundError:
        return False
    with file:
        size = end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(end - _CHUNK, 0))
            newline = file.read(end - start).rfind(b"\n")
            end = start + newline + 1
            if newline >= 0:
                break
        if end < size:
            file.truncate(end)
        return end > 0
