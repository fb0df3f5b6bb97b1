"""Sources whose rows code makes: ranges of tensors, and PyTorch's and Hugging Face's datasets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from localray.data import blocks
from localray.data.block import BlockMetadata
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.datasource.datasource import Datasource, ReadTask

_ITEMS_AT_ONCE = 256


@dataclass
class Tensors(Datasource):
    rows: int
    shape: tuple[int, ...]

    def get_name(self) -> str:
        return f"range_tensor({self.rows})"

    def schema(self) -> pa.Schema:
        return pa.schema({"data": pa.fixed_shape_tensor(pa.int64(), self.shape)})

    def estimate_inmemory_data_size(self) -> int:
        return 8 * self.rows * math.prod(self.shape)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        parts = max(parallelism, math.ceil(self.estimate_inmemory_data_size() / BLOCK_SIZE))
        return [
            ReadTask(partial(self._fill, start, stop), BlockMetadata(stop - start, None, None))
            for start, stop in blocks.divide(self.rows, parts)
        ]

    def _fill(self, start: int, stop: int) -> Iterator[Any]:
        numbers = np.arange(start, stop, dtype=np.int64).repeat(math.prod(self.shape))
        yield {"data": numbers.reshape(stop - start, *self.shape)}


@dataclass
class OneTask(Datasource):
    name: str
    read: Callable[[], Iterator[Block]]

    def get_name(self) -> str:
        return self.name

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        return [ReadTask(self.read, BlockMetadata(None, None, None))]


def torch_blocks(dataset: Any) -> Iterator[Block]:
    is_indexed = not hasattr(dataset, "__iter__") and hasattr(dataset, "__len__")
    items = map(dataset.__getitem__, range(len(dataset))) if is_indexed else iter(dataset)
    while rows := [{"item": item} for item in islice(items, _ITEMS_AT_ONCE)]:
        yield blocks.from_rows(rows)


def huggingface_blocks(dataset: Any) -> Iterator[Block]:
    for table in dataset.with_format("arrow").iter(_ITEMS_AT_ONCE):
        yield table.replace_schema_metadata()
