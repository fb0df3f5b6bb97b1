"""Runs a Dataset into a `Datasink`."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import logging
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from localray.data.blocks import Block, size_of
from localray.data.compute import Compute
from localray.data.datasource.datasink import Datasink, SaveMode, TaskContext, WriteResult
from localray.data.datasource.file_datasink import _FileDatasink
from localray.data.flow import Flow, Piece, Run, Span, Transform, Work
from localray.data.io import partitions
from localray.data.io.resuming import Progress
from localray.data.io.sinks import TableFiles
from localray.data.io.staging import Attempt, Staged, Staging
from localray.data.plan import Node, Unary
from localray.data.task import current_task

Execute = Callable[[Node], Generator[Span, None, None]]

_logger = logging.getLogger("localray.data")


class _Written(NamedTuple):
    """What a task reports."""

    task: int
    rows: int
    size: int
    value: Any
    files: list[Staged]


@dataclass(frozen=True)
class _Writer:
    sink: Datasink[Any]
    write_uuid: str = ""
    staging_directory: str = ""
    first_task: int = 0  # A write that resumes goes on counting, so that names stay distinct.
    keeps_blocks: bool = False  # Whether the user has said how many there are to be.

    def __call__(self, stream: Iterator[Block]) -> Iterator[Piece]:
        rows = size = 0

        def counted() -> Iterator[Block]:
            nonlocal rows, size
            for block in filter(len, stream):
                rows, size = rows + len(block), size + size_of(block)
                yield block

        blocks = counted()
        if (first := next(blocks, None)) is None:
            return
        sink, files = self.sink, []
        if isinstance(sink, _FileDatasink):
            sink = copy.copy(sink)
            sink._attempt = Attempt(sink.path, self.staging_directory)
            sink._keeps_blocks = self.keeps_blocks
            files = sink._attempt.files
        index = self.first_task + current_task().index
        context = TaskContext(index, "Write", {"write_uuid": self.write_uuid})
        value = sink.write(itertools.chain([first], blocks), context)
        yield Piece(None, _Written(index, rows, size, value, files))


@dataclass(frozen=True, eq=False)
class Write(Unary):
    writer: _Writer
    compute: Compute
    is_done: Callable[[Hashable], bool] | None = None

    def __str__(self) -> str:
        return self.writer.sink.get_name()

    def lower(self) -> Flow:
        flow, sink = self.input.lower(), self.writer.sink
        if self.is_done:
            flow = flow.skipping(self.is_done)
        if sink.min_rows_per_write or sink.min_bytes_per_write:
            flow = self._gathering(flow)
        return flow.then(Transform(str(self), self.writer, self.compute))

    def _gathering(self, flow: Flow) -> Flow:
        sink = self.writer.sink
        keys, multiple = [], 1
        if isinstance(sink, TableFiles):
            keys, multiple = sink.partition_cols, sink.sizes.multiple
        if keys:
            flow = flow.then(Transform("partition", partial(partitions.group_blocks, keys)))

        def work(run: Run) -> Iterator[Work]:
            for spans in partitions.gathered(
                run.stream(flow),
                is_grouped=bool(keys),
                rows=sink.min_rows_per_write,
                size=sink.min_bytes_per_write,
                multiple=multiple,
            ):
                yield Work(_as_they_are, spans)

        return Flow("gather", work, inputs=(flow,), compute=self.compute)


def write(
    execute: Execute, node: Node, sink: Datasink[Any], compute: Compute, *, resume: bool = False
) -> None:
    if resume and not isinstance(sink, _FileDatasink):
        raise ValueError("resume=True needs a RowBasedFileDatasink or a BlockBasedFileDatasink.")
    try:
        if isinstance(sink, _FileDatasink):
            results = _write_files(execute, node, sink, compute, resume)
            if results is None:
                return
        else:
            _start(sink, node)
            with contextlib.closing(execute(Write(node, _Writer(sink), compute))) as spans:
                results = [span.note for span in spans if span.note]
        rows, size = sum(each.rows for each in results), sum(each.size for each in results)
        sink.on_write_complete(WriteResult(rows, size, [each.value for each in results]))
    except Exception as error:
        sink.on_write_failed(error)
        raise


def _start(sink: Datasink[Any], node: Node) -> None:
    if inspect.signature(sink.on_write_start).parameters:
        sink.on_write_start(node.schema())
    else:  # It was written for an earlier Ray.
        sink.on_write_start()


def _write_files(
    execute: Execute, node: Node, sink: _FileDatasink, compute: Compute, resume: bool
) -> list[_Written] | None:
    """None if the mode says to write nothing."""
    if resume and (sink.min_rows_per_write or sink.min_bytes_per_write):
        raise ValueError(
            "resume=True keeps the files of each part of the input apart, so it cannot promise a "
            "least size of file. Leave out one of the two."
        )
    staging = Staging(sink.filesystem, sink.path, is_resumable=resume)
    if staging.is_taken() and sink.mode not in (SaveMode.APPEND, SaveMode.OVERWRITE):
        if sink.mode is not SaveMode.IGNORE:
            raise ValueError(
                f"Path {sink.path} already exists. Pass mode='overwrite' to replace it, 'append' "
                "to add to it, or 'ignore' to leave it."
            )
        _logger.warning("Nothing is written, because %s exists and mode='ignore'.", sink.path)
        return None
    progress = Progress(staging, _describe(node, sink)) if resume else None
    staging.begin(may_create=sink.try_create_dir, is_replacing=sink.mode is SaveMode.OVERWRITE)
    try:
        _start(sink, node)
        first_task = progress.first_task if progress else 0
        keeps_blocks = node.num_blocks() is not None
        writer = _Writer(sink, staging.write_uuid, staging.directory, first_task, keeps_blocks)
        plan = Write(node, writer, compute, progress.is_done if progress else None)
        with contextlib.closing(execute(plan)) as spans:
            results = list(_recorded(spans, progress))
        files = [file for each in results for file in each.files]
        if progress:
            files += progress.reused_files()
            progress.report()
        staging.commit(files)
    except BaseException:
        if not resume:
            with contextlib.suppress(OSError):  # The first error says more.
                staging.discard()
        raise
    return results


def _recorded(spans: Iterator[Span], progress: Progress | None) -> Iterator[_Written]:
    """Order is kept, so a part is finished once a result of another one arrives."""
    for key, group in itertools.groupby((s for s in spans if s.note), lambda span: span.origin):
        results: list[_Written] = [span.note for span in group]
        if progress:
            rows, files = sum(r.rows for r in results), [f for r in results for f in r.files]
            progress.record(key, results[-1].task + 1, rows, files)
        yield from results


def _describe(node: Node, sink: _FileDatasink) -> list[str]:
    """The steps by name. Their code may change, since mending it is why a write is run again."""

    def steps(node: Node) -> list[str]:
        if not node.inputs:  # The keys of its parts describe a source.
            return []
        return [*(step for each in node.inputs for step in steps(each)), str(node)]

    keys = sink.partition_cols if isinstance(sink, TableFiles) else []
    return [*steps(node), f"{sink.get_name()}({', '.join(keys)})"]


def _as_they_are(*blocks: Block) -> tuple[Block, ...]:
    return blocks
