"""Takes a requirements file, and the files that it includes, to the nodes as they are."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypedDict

from pip_requirements_parser import (  # type: ignore[import-untyped, unused-ignore]
    InstallationError,
    OptionLine,
    RequirementsFile,
    auto_decode,
)


class Snapshot(TypedDict):
    """A requirements file as the submitter found it. It is JSON data."""

    path: str
    directory: str  # The submitter's current one, from which an installer finds `./package`.
    contents: dict[str, str]  # The bytes of this file and those it includes, in base 64, by path.


def take_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    """An included file that is not here is left to the installer, as a URL or a variable is."""
    main = os.path.abspath(path)
    contents: dict[str, str] = {}
    pending = [main]
    while pending:
        if (name := pending.pop()) not in contents:
            data = Path(name).read_bytes()
            contents[name] = base64.b64encode(data).decode()
            pending += filter(os.path.isfile, _included(name, data))
    return Snapshot(path=main, directory=os.getcwd(), contents=contents)


@lru_cache(maxsize=32)  # Every `options()` that names the file asks, and parsing is slow.
def _included(path: str, data: bytes) -> list[str]:
    """`data` only keeps a changed file out of the cache."""
    try:
        lines = list(RequirementsFile.parse(path))
    except (InstallationError, LookupError, UnicodeError) as error:
        raise ValueError(
            f"{path} is unreadable: {error}. Save it as UTF-8, and use a UTF-8 locale"
        ) from None
    return [
        os.path.normpath(os.path.join(os.path.dirname(path), name))
        for line in lines
        if isinstance(line, OptionLine)
        for option in ("requirements", "constraints")
        for name in line.options.get(option, ())
    ]


def lines_of(snapshot: Snapshot) -> list[str]:
    return _text(snapshot["contents"][snapshot["path"]]).splitlines()


def whole_text(snapshot: Snapshot) -> str:
    return "\n".join(map(_text, snapshot["contents"].values()))


def _text(content: str) -> str:
    return str(auto_decode(base64.b64decode(content)))


def locate(snapshot: Snapshot, lines: Sequence[str], copies: Path) -> str:
    """The file to give to the installer, on a node.

    That is the original where the node has it unchanged, so that all which it names is beside it.
    Otherwise the snapshot is written below `copies`, with `lines` if the program has edited them.
    """
    contents = {path: base64.b64decode(text) for path, text in snapshot["contents"].items()}
    if lines != lines_of(snapshot):
        contents[snapshot["path"]] = as_file(lines)
    if all(_holds(path, data) for path, data in contents.items()):
        return snapshot["path"]
    for path, data in contents.items():
        copy = _below(copies, path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data)
    return str(_below(copies, snapshot["path"]))


def as_file(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _holds(path: str, data: bytes) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and Path(path).read_bytes() == data


def _below(root: Path, path: str) -> Path:
    return root / os.path.abspath(path).lstrip(os.sep)
