"""The text of a file, in chunks of whole lines."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any, TextIO

from localray.data.blocks import BLOCK_SIZE
from localray.data.io.format import Part
from localray.data.io.paths import File

CHUNK_SIZE = BLOCK_SIZE
_PEEK = 2**16
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive. Save or unpack it as text",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as text",
    b"PAR1\x15": "a Parquet file. Use read_parquet(), or leave it out with file_extensions",
    b"\x1f\x8b": "compressed. Give it the extension .gz",
}


@contextlib.contextmanager
def opened(file: File, encoding: str, stream_options: dict[str, Any]) -> Iterator[TextIO]:
    """A byte-order mark outranks `encoding`."""
    with file.open(**stream_options) as raw:
        buffered = io.BufferedReader(raw)
        head = buffered.peek(16)[:16]
        for magic, what in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise ValueError(f"it is {what}.")
        if (marked := json.detect_encoding(head)) in _MARKED:
            encoding = marked
        elif marked != "utf-8" and _is_utf8(encoding):
            raise UnicodeError(
                "it has zero bytes, so it is binary, or 'utf-16-le' without a byte-order mark"
            )
        yield io.TextIOWrapper(buffered, encoding, newline="")


def more(stream: TextIO, size: int | None = None) -> str:
    return stream.read(size or CHUNK_SIZE) + stream.readline()


def chunks(
    part: Part, encoding: str, stream_options: dict[str, Any], *, is_limited: bool = False
) -> Iterator[str]:
    """The first chunk is small if only a few rows may be wanted."""
    if part.bounds:
        yield within(part)
        return
    with opened(part.file, encoding, stream_options) as stream:
        text = more(stream, _PEEK if is_limited else None)
        while text:
            yield text
            text = more(stream)


def divide(file: File, encoding: str, stream_options: dict[str, Any]) -> list[Part]:
    """Ranges of bytes, or none if the file can only be read from its start."""
    if file.is_url or stream_options.get("compression", file.compression) or not _is_utf8(encoding):
        return []
    with file.open(seekable=True) as stream:
        head = stream.read(_PEEK)
    if b"\n" not in head or not json.detect_encoding(head).startswith("utf-8"):
        return []
    starts = range(0, file.size, CHUNK_SIZE)
    # The last range has no end, because the file may have grown since it was found.
    stops = [*starts[1:], -1]
    return [Part(file, CHUNK_SIZE, bounds) for bounds in zip(starts, stops, strict=True)]


def within(part: Part) -> str:
    """The lines that begin in a range of bytes."""
    assert part.bounds is not None
    start, stop = part.bounds
    with part.file.open(seekable=True) as raw:
        stream = io.BufferedReader(raw, _PEEK)
        if start:
            stream.seek(start - 1)
            stream.readline()
        data = stream.read(max(0, stop - stream.tell()) if stop >= 0 else -1)
        if data and not data.endswith(b"\n"):
            data += stream.readline()
    return data.decode("utf-8" if start else "utf-8-sig")


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name == "utf-8"
