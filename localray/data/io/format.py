"""What a scan needs to know about one kind of file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from localray.data.blocks import Block, Row
from localray.data.io.paths import File

# Calls a function on each item, in tasks, and returns the results in order.
InTasks = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

_COMPRESSION_RATIO = 5  # A guess, for a file whose name or options say that it is compressed.


@dataclass(frozen=True)
class Request:
    """What the rest of the plan will use. A format may give more, and the scan drops that."""

    columns: frozenset[str] | None = None
    predicates: tuple[Any, ...] = ()  # Expressions of pyarrow.compute, each with its columns.
    limit: int | None = None
    may_encode: bool = False  # Whether text may come as dictionaries.
    fewest_parts: int = 1  # Of each large file, to keep the CPUs busy.


class Part(NamedTuple):
    """A piece of a file that a task can read by itself."""

    file: File
    weight: int  # About how many bytes its rows take in memory.
    bounds: tuple[int, ...] | None = None  # In the format's own units. None is the whole file.
    detail: Any = None  # What the format has found out about the file while dividing it.


class Format:
    name: str  # As in "cannot be read as CSV".
    declared: pa.Schema | None = None  # The user's schema, to which every file is converted.
    is_columnar = False  # Whether the columns that are not wanted cost nothing.
    is_built_in = True  # A user's reader runs only when rows are asked for.
    _stream_options: dict[str, Any]

    def weight(self, file: File) -> int:
        """About how many bytes the file's rows take in memory."""
        is_compressed = self._stream_options.get("compression", file.compression)
        return file.size * (_COMPRESSION_RATIO if is_compressed else 1)

    def names(self, file: File) -> list[str]:
        """The columns of a file, found from its start."""
        raise NotImplementedError

    def schema(self, found: Sequence[File], *, is_thorough: bool = False) -> pa.Schema | None:
        """Of all files, if it is known without reading rows. It may come from a sample of them."""
        return None

    def num_rows(self, file: File) -> int | None:
        """The exact number, if it is known without reading rows."""
        return None

    def divide(self, file: File, request: Request, in_tasks: InTasks) -> Iterable[Part]:
        """The parts of a file that is larger than a block. This runs on the driver."""
        return [Part(file, self.weight(file))]

    def read(self, part: Part, request: Request) -> Iterator[Block | Row]:
        raise NotImplementedError
