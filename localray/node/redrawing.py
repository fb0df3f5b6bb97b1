"""Reduces the ways in which progress bars redraw themselves to one: a line that starts again.

tqdm draws a nested bar by going down with newlines, and coming back up with escape codes. Here
that bar joins the outer one's line instead, after an `UP`.
"""

import re

UP = b"\033[A"

_NESTED = re.compile(rb"(\n{1,8})\r([^\n]*?)((?:\033\[A)+)")
_DESCENT = re.compile(rb"\n{1,8}(?:\r[^\r\n]*\r?)?\Z")
_ELAPSED = re.compile(rb" \[\d+:\d\d")
_WIDEST_BAR = 1000


def flatten(data: bytes) -> bytes:
    return _NESTED.sub(_join, data) if UP in data else data


def split_undecided(data: bytes) -> tuple[bytes, bytes]:
    """A newline after an incomplete bar may end it, or lead to a nested one. Split that off."""
    if descent := _DESCENT.search(data, max(0, len(data) - _WIDEST_BAR)):
        before = data[: descent.start()]
        _, is_redrawn, bar = before.rpartition(b"\n")[2].rpartition(b"\r")
        if is_redrawn and _ELAPSED.search(bar) and b"100%" not in bar.partition(UP)[0]:
            return before, descent[0]
    return data, b""


def latest(line: bytes) -> bytes:
    """Drop the parts of an unfinished line that have been drawn over, or it would grow for ever."""
    bars = line[max(0, line.rstrip(b"\r").rfind(b"\r")) :].split(UP)
    return UP.join(bars[:1] + bars[1:][-1:])


def as_shown(line: bytes) -> str:
    text = line.rstrip(b"\r").rpartition(b"\r")[2]
    if UP in text:
        outer, *_, inner = text.split(UP)
        heading = outer.partition(b"|")[0].strip()
        text = b" > ".join(filter(None, (heading, inner))) if inner.strip() else outer
    return text.decode(errors="backslashreplace")


def _join(nested: re.Match[bytes]) -> bytes:
    down, bar, up = nested.groups()
    return down[up.count(UP) :] + UP + bar.replace(b"\r", b"")
