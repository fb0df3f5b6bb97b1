"""What a task does with its parts of files: read, add the path's columns, filter and select."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from localray.core.text import without_credentials
from localray.data import blocks
from localray.data.blocks import BLOCK_SIZE, Block, Row
from localray.data.datasource.partitioning import Partitioning, PathPartitionParser
from localray.data.expressions import Expr
from localray.data.io import schemas
from localray.data.io.format import Format, Part, Request
from localray.data.io.paths import File
from localray.data.task import FileTypes, current_task, note_types, skip

_PATH_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


@dataclass(frozen=True)
class Reader:
    """The fields are those of a `Scan`, without its list of files."""

    format: Format
    partitioning: Partitioning | None
    include_paths: bool
    schema: pa.Schema | None
    chosen: list[str] | None
    condition: Any
    wanted: frozenset[str] | None
    predicates: tuple[Expr, ...]
    limit: int | None
    may_encode: bool
    first_path: str  # It stands for all the files.

    @cached_property
    def request(self) -> Request:
        names = self.wanted if self.chosen is None or self.wanted is not None else self.chosen
        needed = None
        if names is not None and self.condition is None:  # Arrow does not tell its columns.
            needed = frozenset(names).union(*(each._columns() for each in self.predicates))
        conditions = []
        for predicate in self.predicates:
            with contextlib.suppress(TypeError, ValueError, NotImplementedError):
                conditions.append((predicate.to_pyarrow(), predicate._columns()))
        is_filtered = self.predicates or self.condition is not None
        return Request(
            needed, tuple(conditions), None if is_filtered else self.limit, self.may_encode
        )

    def constants(self, file: File) -> dict[str, Any]:
        """The columns that come from a file's path."""
        values = PathPartitionParser(self.partitioning)(file.bare_path) if self.partitioning else {}
        return {**values, "path": file.path} if self.include_paths else values

    def type_of(self, constant: str) -> pa.DataType:
        types = self.partitioning and self.partitioning.field_types
        return _PATH_TYPES[(types or {}).get(constant, str)]

    def read(self, parts: Sequence[Part]) -> Iterator[Block]:
        """The rows of small files are gathered, so that the next step gets blocks worth a call."""
        held: list[Any] = []
        size = rows = 0
        first = parts[0].file  # Of the files that are held.
        with contextlib.closing(self._items(parts)) as items:
            for file, item in items:
                is_row = isinstance(item, dict)
                weight = blocks.weight_of(item) if is_row else item.get_total_buffer_size()
                if held and (size + weight > BLOCK_SIZE or not _are_alike(held[0], item)):
                    yield self._gathered(held, first)
                    held, size = [], 0
                first = first if held else file
                held.append(item)
                size += weight
                rows += (not self.predicates) if is_row else len(item)
                if self.limit is not None and rows >= self.limit:
                    break
                if size >= BLOCK_SIZE // 2 and not is_row:
                    yield self._gathered(held, first)
                    held, size = [], 0
        if held:
            yield self._gathered(held, first)

    def read_columns(self, part: Part) -> Iterator[Block]:
        """A block without rows."""
        for block in replace(self, predicates=(), limit=1).read([part]):
            yield block.slice(0, 0)

    def _items(self, parts: Sequence[Part]) -> Generator[tuple[File, Any], None, None]:
        for part in parts:
            constants = self.constants(part.file)
            for item in self._sound(part, constants):
                yield part.file, item if isinstance(item, dict) else self._narrow(item, part.file)

    def _sound(self, part: Part, constants: dict[str, Any]) -> Iterator[Block | Row]:
        """Whatever is raised here is the file's fault, and so it can be skipped."""
        try:
            for item in self.format.read(part, self.request):
                if isinstance(item, dict):
                    yield item | {k: v for k, v in constants.items() if k not in item}
                elif not blocks.is_blank(item):
                    if self.schema is None:
                        note_types(FileTypes(self.first_path, part.file.path, item.schema))
                    yield self._completed(item, constants)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            skip("file", part.file.shown_path, _blaming(part.file, self.format, error))

    def _completed(self, block: Block, constants: dict[str, Any]) -> Block:
        needed = self.request.columns
        for name, value in constants.items():
            if name not in block.column_names and (needed is None or name in needed):
                column = pa.repeat(pa.scalar(value, self.type_of(name)), len(block))
                block = block.append_column(name, column)
        if self.schema is None:
            return block
        schema = pa.schema(f for f in self.schema if needed is None or f.name in needed)
        if self.format.declared is None:
            schema = schemas.widened(schema, block.schema)
        return schemas.conformed(block, schema, may_encode=self.may_encode)

    def _narrow(self, block: Block, file: File) -> Block:
        self._come_from(file)
        if self.condition is not None:
            block = block.filter(self.condition)
        if self.chosen is not None:
            blocks.require(self.chosen, self.schema.names if self.schema else block.column_names)
            block = block.select([name for name in self.chosen if name in block.column_names])
        if not self.predicates:
            return blocks.keep(block, self.wanted)
        for predicate in self.predicates:
            blocks.require(sorted(predicate._columns()), block.column_names)
        *first, last = self.predicates
        for predicate in first:  # They go in order, since one may guard the next against an error.
            block = blocks.filter(block, predicate._evaluate(block))
        return blocks.filter(blocks.keep(block, self.wanted), last._evaluate(block))

    def _gathered(self, items: list[Any], first: File) -> Block:
        self._come_from(first)
        if isinstance(items[0], dict):
            return self._narrow(blocks.from_rows(items), first)
        return blocks.concatenate(items)

    def _come_from(self, file: File) -> None:
        """A later step that misses a column sees only those that were read, and no file's name."""
        if self.request.columns is not None or self.predicates:
            current_task().describe_input = partial(self._describe, file)

    def _describe(self, file: File) -> str:
        names = dict.fromkeys([*self.format.names(file), *self.constants(file)])
        return f"The rows come from {file.shown_path}, which has {list(names)}."


def _are_alike(first: Any, second: Any) -> bool:
    return isinstance(first, dict) or bool(first.schema == second.schema)


def _blaming(file: File, format: Format, error: Exception) -> Exception:
    if isinstance(error, FileNotFoundError | PermissionError):
        return error
    kind = OSError if isinstance(error, OSError) else ValueError
    named = kind(without_credentials(f"{file.path} cannot be read as {format.name}: {error}"))
    named.__suppress_context__ = isinstance(error, ValueError | OSError)
    return named
