"""Small helpers for messages that people read."""

import os
from collections.abc import Iterable, Sequence
from typing import TextIO

_LONGEST_TEXT = 1_000_000


def printable(text: str) -> str:
    """Escape lone surrogates, which UTF-8, and so the wire, cannot carry."""
    return text.encode("utf-8", "backslashreplace").decode()


def harmless(text: str) -> str:
    """Escape what a terminal would act on, line ends included."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_colours(text: str) -> str:
    """Drop the escape codes that colour a terminal's text or move its cursor."""
    import re

    return re.sub(r"\033\[[0-9;?]*[A-Za-z]", "", text)


def without_credentials(text: str) -> str:
    """Mask the `user:password@` of each URI in a text, and the options that look like secrets."""
    if "://" not in text:
        return text
    import re

    # A password may have a slash that was not escaped, but digits before a slash are a port.
    text = re.sub(r"://[^\s/:\[]*:(?:[^\s/]*@|(?!\d+/)[^\s@]*@)", "://***@", text)
    text = re.sub(r"(https?://)[^\s/?]*@", r"\1***@", text)  # There a token may stand alone.
    option = r"(?i)([?&][\w-]*(?:credential|key|password|secret|sig|token)[\w-]*=)[^\s&'\"]+"
    return re.sub(option, r"\1***", text)


def screen_width(text: str) -> int:
    """The columns that harmless text fills: two for most Asian letters, and none for an accent."""
    from unicodedata import category, east_asian_width

    spacing = (c for c in text if category(c) not in ("Mn", "Me"))
    return sum(2 if east_asian_width(c) in ("W", "F") else 1 for c in spacing)


def redrawable_width(terminal: TextIO) -> int:
    """The columns that a line may fill. One that wrapped could not be redrawn."""
    try:
        return (os.get_terminal_size(terminal.fileno()).columns or 80) - 1
    except (OSError, ValueError):
        return 79


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """A harmless line for each row, with the cells of a column below one another."""
    cells = [[harmless(cell) for cell in row] for row in rows]
    widths = [max(map(screen_width, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(_pad, row, widths)).rstrip() for row in cells]


def _pad(cell: str, width: int) -> str:
    return cell + " " * (width - screen_width(cell))


def byte_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt name: the nearest known one, or else all of them."""
    import difflib

    names = sorted(known)
    if nearest := difflib.get_close_matches(wrong, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}."


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, but got {value!r}.")
    if len(value) > _LONGEST_TEXT:
        raise ValueError(f"{name} may have {_LONGEST_TEXT:,} characters, but has {len(value):,}.")
    if printable(value) != value:
        raise ValueError(f"{name} must be valid Unicode, but got {value!r}.")


def check_name(name: str, value: object) -> None:
    check_text(name, value)
    if not value:
        raise ValueError(f"{name} must be a non-empty string.")
