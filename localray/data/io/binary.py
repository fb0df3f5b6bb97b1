"""Files that are read whole: as bytes, as an image, or as a NumPy array."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from localray.core.optional import require
from localray.data import blocks
from localray.data.blocks import Block, Row
from localray.data.checks import check_count
from localray.data.io.format import Format, Part, Request
from localray.data.io.paths import File

_IMAGE_EXPANSION = 10  # A guess at how much larger an image is once decoded.


class Bytes(Format):
    name = "bytes"

    def __init__(self, stream_options: dict[str, Any]) -> None:
        self._stream_options = stream_options

    def names(self, file: File) -> list[str]:
        return ["bytes"]

    def schema(self, found: Sequence[File], *, is_thorough: bool = False) -> pa.Schema:
        return pa.schema({"bytes": pa.binary()})

    def num_rows(self, file: File) -> int:
        return 1

    def read(self, part: Part, request: Request) -> Iterator[Row]:
        yield {"bytes": _content(part.file, self._stream_options)}


class Images(Format):
    name = "an image"

    def __init__(
        self, stream_options: dict[str, Any], size: tuple[int, int] | None, mode: str | None
    ) -> None:
        modes = require("PIL.Image", "read_images()", "pillow").MODES
        if mode is not None and mode not in modes:
            raise ValueError(f"mode must be one of Pillow's, {modes}, but got {mode!r}.")
        if size is not None:
            if not isinstance(size, Sequence) or len(size) != 2:
                raise ValueError(f"size must be (height, width), but got {size!r}.")
            for length in size:
                check_count("Each number in size", length)
        self._stream_options = stream_options
        self._size = size
        self._mode = mode

    def weight(self, file: File) -> int:
        decoded = 3 * self._size[0] * self._size[1] if self._size else 0
        return decoded or file.size * _IMAGE_EXPANSION

    def names(self, file: File) -> list[str]:
        return ["image"]

    def num_rows(self, file: File) -> int:
        return 1

    def read(self, part: Part, request: Request) -> Iterator[Row]:
        from PIL import Image, UnidentifiedImageError

        try:
            image: Any = Image.open(io.BytesIO(_content(part.file, self._stream_options)))
        except UnidentifiedImageError:
            raise ValueError("Pillow does not know its format.") from None
        if self._size and image.size != (wanted := (self._size[1], self._size[0])):
            image = image.resize(wanted, Image.Resampling.BILINEAR)
        if self._mode and image.mode != self._mode:
            image = image.convert(self._mode)
        yield {"image": np.asarray(image)}


class Arrays(Format):
    name = "a NumPy array"

    def __init__(self, stream_options: dict[str, Any], load_options: dict[str, Any]) -> None:
        self._stream_options = stream_options
        self._load_options = load_options

    def names(self, file: File) -> list[str]:
        return ["data"]

    def read(self, part: Part, request: Request) -> Iterator[Block]:
        array = np.load(io.BytesIO(_content(part.file, self._stream_options)), **self._load_options)
        if not isinstance(array, np.ndarray):
            raise ValueError("it holds several arrays. Save each with numpy.save().")
        yield blocks.from_batch({"data": np.atleast_1d(array)})


def _content(file: File, stream_options: dict[str, Any]) -> bytes:
    with file.open(**stream_options) as stream:
        return bytes(stream.read())
