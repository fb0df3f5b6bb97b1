"""The methods that run a Dataset for its rows, or say what it is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from localray.data import blocks, nodes, optimizer
from localray.data.block import BlockMetadata, RefBundle
from localray.data.blocks import Block, Row
from localray.data.checks import check_count, check_optional_count
from localray.data.context import BadInput
from localray.data.methods.base import DatasetBase
from localray.data.schema import Schema
from localray.data.sources import Stored, whole_block
from localray.util.portability import note_unportable

if TYPE_CHECKING:
    from typing_extensions import Self


class ResultMethods(DatasetBase):
    def take(self, limit: int = 20) -> list[Row]:
        """The first rows. The work that is still under way then is cancelled."""
        check_count("limit", limit, at_least=0)
        return [row for block in self._first(limit) for row in blocks.to_rows(block)]

    def take_all(self, limit: int | None = None) -> list[Row]:
        """All rows. More than `limit` are an error."""
        return [row for block in self._all(limit) for row in blocks.to_rows(block)]

    def take_batch(self, batch_size: int = 20, *, batch_format: str | None = "default") -> Any:
        """The first rows as one batch."""
        check_count("batch_size", batch_size)
        blocks.check_format(batch_format)
        if not (block := blocks.concatenate(self._first(batch_size))):
            raise ValueError("The dataset is empty.")
        return blocks.to_batch(block, batch_format, writable=True)

    def show(self, limit: int = 20) -> None:
        """Print the first rows, one to a line."""
        for row in self.take(limit):
            print(row)

    def count(self) -> int:
        """The number of rows. Steps are run only if nothing else tells."""
        is_certain = isinstance(self._node, Stored) or not optimizer.skips_inputs(self._context)
        if is_certain and (rows := self._node.num_rows()) is not None:
            return rows
        return sum(span.note for span in self._spans(nodes.Count(self._node), keeps_all=True))

    def schema(self, fetch_if_missing: bool = True) -> Schema | None:
        """The columns and their types. After a function, one row is computed to find them."""
        if (schema := self._seen_schema or self._node.schema()) is None and fetch_if_missing:
            self._first(1)
            schema = self._seen_schema
        return None if schema is None else Schema(schema)

    def columns(self, fetch_if_missing: bool = True) -> list[str] | None:
        """The names of the columns, found as `schema` finds them."""
        if (names := self._node.names()) is not None:
            return names
        schema = self.schema(fetch_if_missing)
        return schema.names if schema else None

    def num_blocks(self) -> int:
        """The number of blocks. A Dataset that is not materialized may have to run to tell."""
        return self._node.num_blocks() or sum(1 for _ in self._spans())

    def size_bytes(self) -> int:
        """The size in memory. For files that are only read, it is an estimate."""
        size = None if self._node.inputs else self._node.size_bytes()
        return sum(span.nbytes for span in self._spans()) if size is None else size

    def input_files(self) -> list[str]:
        """The paths of the files that are read."""
        return self._node.input_files()

    def materialize(self) -> Self:
        """Run the steps now, and return a Dataset of the results, which the object store holds."""
        result = self._derive(self._stored())
        result._stats = self._stats
        return result

    def iter_internal_ref_bundles(self) -> Iterator[RefBundle]:
        """The ref of each block, as an Arrow table, with its metadata."""
        with contextlib.closing(self._spans()) as spans:
            for span in spans:
                yield RefBundle(((whole_block(span), BlockMetadata(span.rows, span.nbytes)),))

    def explain(self) -> None:
        """Print the plan: as it was written, as it was optimized, and as it will run."""
        print(optimizer.explain(self._node, self._context))

    def stats(self) -> str:
        """Where the time of the latest run went. It is empty before the first."""
        return str(self._stats or "")

    def bad_inputs(self) -> list[BadInput]:
        """The first thousand rows, files and blocks that the latest run skipped. Not in Ray."""
        note_unportable("Ray lacks Dataset.bad_inputs. Catch errors in your function.")
        return list(self._stats.bad_inputs) if self._stats else []

    def _first(self, rows: int) -> list[Block]:
        found = list(self._blocks(nodes.Limit(self._node, rows))) if rows else []
        if (block := blocks.concatenate(found)).num_columns:
            self._seen_schema = self._seen_schema or block.schema
        return found

    def _all(self, limit: int | None) -> Iterator[Block]:
        check_optional_count("limit", limit, at_least=0)
        rows = 0
        with contextlib.closing(self._spans()) as spans:
            for span in spans:
                rows += span.rows
                if limit is not None and rows > limit:
                    raise ValueError(
                        f"The dataset has more than the given limit of {limit} rows. Raise the "
                        "limit, or use take() or iter_batches()."
                    )
                yield span.fetch()
