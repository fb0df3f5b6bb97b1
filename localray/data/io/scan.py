"""The node that reads files: which of them, in which tasks, and what is known without reading."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from localray.data.blocks import BLOCK_SIZE
from localray.data.compute import Compute
from localray.data.context import DataContext
from localray.data.datasource.partitioning import Partitioning
from localray.data.datasource.shuffling import FileShuffleConfig
from localray.data.expressions import Expr
from localray.data.flow import Flow, Piece, Run, Spread, Work, key_of
from localray.data.io import paths
from localray.data.io.format import Format, Part, Request
from localray.data.io.paths import File
from localray.data.io.reader import Reader
from localray.data.plan import Node
from localray.data.task import Task

_PARTS_PER_CPU = 2
_UNREADABLE = (OSError, ValueError)  # The task that reads such a file reports it, or skips it.


class _Memory:
    """What the copies of a scan have learnt. It is not stored, as the files may change."""

    def __init__(self) -> None:
        self.schemas: dict[bool, pa.Schema | None] = {}  # By whether every file was asked.
        self.rows: dict[str, int | None] = {}
        self.preview: pa.Schema | None = None  # That of the first rows.
        self.passes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memory, ()


@dataclass(frozen=True, eq=False)
class Scan(Node):
    name: str
    format: Format
    files: tuple[File, ...]
    compute: Compute
    blocks: int | None  # As the user has asked.
    partitioning: Partitioning | None
    include_paths: bool
    shuffle: FileShuffleConfig | None = None
    chosen: list[str] | None = None  # The option `columns` of read_parquet.
    condition: Any = None  # Its option `filter`, an expression of pyarrow.compute.
    # The optimizer sets these.
    wanted: frozenset[str] | None = None
    predicates: tuple[Expr, ...] = ()
    limit: int | None = None
    may_encode: bool = False
    memory: _Memory = field(default_factory=_Memory)

    def __str__(self) -> str:
        details = [f"{len(self.files)} file{'s' * (len(self.files) != 1)}"]
        if self.wanted is not None:
            details.append(f"columns=[{', '.join(sorted(self.wanted))}]")
        if self.predicates:
            details.append(f"filter={' & '.join(map(str, self.predicates))}")
        if self.limit is not None:
            details.append(f"limit={self.limit}")
        return f"{self.name}({', '.join(details)})"

    def schema(self) -> pa.Schema | None:
        schema = self._schema_with(self.chosen or ())
        if schema is None or self.chosen is None:
            return schema
        if not set(self.chosen) <= set(schema.names):
            return None
        return pa.schema(map(schema.field, self.chosen))

    def likely_schema(self) -> pa.Schema | None:
        if (schema := self.schema()) is not None or not self.format.is_built_in:
            return schema
        if self.memory.preview is None:
            with Task(0, None, DataContext()).running():  # Its warnings go nowhere.
                found = self._reader().read_columns(Part(self.files[0], 0))
                self.memory.preview = next((block.schema for block in found), None)
        return self.memory.preview

    def num_rows(self) -> int | None:
        if self.condition is not None:
            return None
        files, undecided = self._pruned()
        if undecided or (self.chosen is not None and self.schema() is None):
            return None
        if files and self._rows_of(files[0]) is None:
            return None
        counts = paths.each(self.files[0].system, self._rows_of, files)
        return None if None in counts else sum(filter(None, counts))

    def size_bytes(self) -> int:
        return int(sum(map(self.format.weight, self._pruned()[0])) * self._share(self.wanted))

    def input_files(self) -> list[str]:
        return [file.path for file in self.files]

    def push_filter(self, predicate: Expr) -> Node:
        return replace(self, predicates=(*self.predicates, predicate))

    def push_limit(self, rows: int) -> Node:
        return replace(self, limit=rows if self.limit is None else min(rows, self.limit))

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        return replace(self, wanted=wanted)

    def encoded(self) -> Node:
        return replace(self, may_encode=self.condition is None)

    def lower(self) -> Flow:
        flow = Flow(self.name, self._work, compute=self.compute, split=self._split)
        return flow.then(Spread()) if self.blocks else flow

    def _reader(self, schema: pa.Schema | None = None) -> Reader:
        return Reader(
            self.format,
            self.partitioning,
            self.include_paths,
            schema,
            self.chosen,
            self.condition,
            self.wanted,
            self.predicates,
            self.limit,
            self.may_encode,
            self.files[0].path,
        )

    def _schema_with(self, names: Iterable[str]) -> pa.Schema | None:
        """If the sample of files lacks one of the names, all files are asked."""
        known = self.memory.schemas
        for is_thorough in False, True:
            if is_thorough not in known:
                known[is_thorough] = self._find_schema(is_thorough)
            if (schema := known[is_thorough]) is None or set(names) <= set(schema.names):
                break
        return schema

    def _find_schema(self, is_thorough: bool) -> pa.Schema | None:
        if (schema := self.format.schema(self.files, is_thorough=is_thorough)) is None:
            return None
        # Files in one directory have the same keys.
        directories = {file.bare_path.rpartition("/")[0]: file for file in self.files}
        reader = self._reader()
        names = dict.fromkeys(n for file in directories.values() for n in reader.constants(file))
        added = (pa.field(n, reader.type_of(n)) for n in names if n not in schema.names)
        return pa.schema([*schema, *added])

    def _rows_of(self, file: File) -> int | None:
        if file.path not in self.memory.rows:
            try:
                self.memory.rows[file.path] = self.format.num_rows(file)
            except _UNREADABLE:
                return None
        return self.memory.rows[file.path]

    def _pruned(self) -> tuple[Sequence[File], Sequence[Expr]]:
        """The files whose paths allow a match, and the predicates that the paths do not settle."""
        if not self.predicates:
            return self.files, ()
        reader = self._reader()
        values = [reader.constants(file) for file in self.files]
        keys = set(values[0]).intersection(*values)
        if not any(predicate._columns() <= keys for predicate in self.predicates):
            return self.files, self.predicates
        try:
            keys -= set(self.format.names(self.files[0]))  # A file's own column outranks its path.
        except _UNREADABLE:
            return self.files, self.predicates
        table = pa.table({k: pa.array([v[k] for v in values], reader.type_of(k)) for k in keys})
        files, undecided = list(enumerate(self.files)), []
        for predicate in self.predicates:
            matches = None
            if keys and predicate._columns() <= keys & set(self.chosen or keys):
                # An earlier filter may drop the rows for which this one fails.
                with contextlib.suppress(Exception):
                    matches = predicate._evaluate(table).to_pylist()
            if matches is None:
                undecided.append(predicate)
            else:
                files = [(index, file) for index, file in files if matches[index]]
        return [file for _, file in files], undecided

    def _work(self, run: Run) -> Iterator[Work]:
        filtered = [name for predicate in self.predicates for name in predicate._columns()]
        named = [*(self.chosen or ()), *(self.wanted or ()), *filtered]
        reader = self._reader(self._schema_with(named))
        files, undecided = self._pruned()
        if not files:  # One empty block still tells what the columns are.
            yield Work(partial(reader.read_columns, Part(self.files[0], 0)))
            return
        files = self._shuffled(files)
        is_countable = not undecided and self.condition is None
        if self.limit is not None and is_countable:
            files = self._enough(files, self.limit)
        target = self._target(run, files)
        wanted_parts = self.blocks or _PARTS_PER_CPU * run.cpus
        request = replace(reader.request, fewest_parts=math.ceil(wanted_parts / len(files)))
        group: list[Part] = []
        weight = 0
        for part in (part for file in files for part in self._parts(run, request, file)):
            if group and weight + part.weight > target:
                yield Work(partial(reader.read, group), key=_key(group))
                group, weight = [], 0
            group.append(part)
            weight += part.weight
        yield Work(partial(reader.read, group), key=_key(group))

    def _shuffled(self, files: Sequence[File]) -> Sequence[File]:
        if self.shuffle is None:
            return files
        self.memory.passes += 1
        seed = self.shuffle.get_seed(self.memory.passes - 1)
        return random.Random(seed).sample(files, len(files))

    def _enough(self, files: Sequence[File], limit: int) -> Sequence[File]:
        rows = 0
        for index, file in enumerate(files):
            if (count := self._rows_of(file)) is None:
                break
            if (rows := rows + count) >= limit:
                return files[: index + 1]
        return files

    def _target(self, run: Run, files: Sequence[File]) -> float:
        """The weight of a task's parts. Without a wish, it is a power of two.

        That keeps the tasks, and so their keys, the same when a file is mended or taken away
        before a write resumes.
        """
        tasks = self.blocks or run.default_num_blocks
        if len(files) <= tasks:
            return -1
        even = max(1, sum(map(self.format.weight, files)) / tasks)
        return min(BLOCK_SIZE, even if self.blocks else 2 ** int(math.log2(even)))

    def _parts(self, run: Run, request: Request, file: File) -> Sequence[Part]:
        weight = self.format.weight(file)
        # Dividing opens the file here, which is worth it only for memory or for idle CPUs.
        is_heavy = weight * self._share(request.columns) > BLOCK_SIZE
        if is_heavy or (weight > BLOCK_SIZE and request.fewest_parts > 1):
            with contextlib.suppress(*_UNREADABLE):
                return list(self.format.divide(file, request, partial(self._in_tasks, run)))
        return [Part(file, weight)]

    def _share(self, columns: frozenset[str] | None) -> float:
        """How much of a file those columns are."""
        if columns is None or not self.format.is_columnar or not (names := self.names()):
            return 1
        return max(1, len(columns.intersection(names))) / len(names)

    def _in_tasks(
        self, run: Run, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> list[Any]:
        work = [Work(partial(_noted, function, item)) for item in items]
        flow = Flow(f"{self.name} (finding types)", lambda _: work, compute=self.compute)
        return [span.note[0] for span in run.collect(flow)]

    def _split(self, run: Run) -> int:
        size = BLOCK_SIZE / self._share(self.wanted)
        parts = sum(max(1, self.format.weight(file) // size) for file in self.files)
        return math.ceil((self.blocks or run.default_num_blocks) / parts)


def _noted(function: Callable[[Any], Any], item: Any) -> Iterator[Piece]:
    yield Piece(None, (function(item),))


def _key(parts: list[Part]) -> str:
    """It is the same in another process, unless a file has changed."""
    return key_of([(p.file.path, p.file.size, p.file.modified, p.bounds) for p in parts])
