"""The methods that run a Dataset and divide its rows. They cut spans, and so copy nothing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from localray.data import blocks, columns
from localray.data.blocks import Block
from localray.data.checks import check_count, check_optional_count
from localray.data.flow import Flow, Work, cut_spans
from localray.data.methods.base import DatasetBase
from localray.data.nodes import Select
from localray.data.plan import Unary
from localray.data.sources import Stored

if TYPE_CHECKING:
    from typing_extensions import Self


class SplitMethods(DatasetBase):
    def split(
        self, n: int, *, equal: bool = False, locality_hints: Sequence[Any] | None = None
    ) -> list[Self]:
        """`n` materialized Datasets of consecutive rows, whose lengths differ by at most one.

        With `equal` they do not differ, and up to `n - 1` rows are dropped. `locality_hints` have
        no effect.
        """
        check_splits(n, locality_hints)
        stored = self._stored()
        each, extra = divmod(stored.num_rows(), n)
        return self._cut(stored, [i * each + (0 if equal else min(i, extra)) for i in range(n + 1)])

    def split_at_indices(self, indices: Sequence[int]) -> list[Self]:
        """Materialized Datasets of the rows before, between and after the indices."""
        if not len(indices):
            raise ValueError("indices must be at least of length 1.")
        for index in indices:
            check_count("Each of the indices", index, at_least=0)
        if sorted(indices) != list(indices):
            raise ValueError(f"indices must be sorted, but got {indices}.")
        stored = self._stored()
        return self._cut(stored, [0, *map(int, indices), stored.num_rows()])

    def split_proportionately(self, proportions: Sequence[float]) -> list[Self]:
        """Materialized Datasets with these shares of the rows, and one with the rest."""
        if not len(proportions) or min(proportions) <= 0 or sum(proportions) >= 1:
            raise ValueError(
                "proportions must be one or more numbers that are bigger than 0 and sum to less "
                f"than 1, but got {proportions}."
            )
        stored = self._stored()
        bounds = [rows := stored.num_rows()]
        for share in reversed(list(itertools.accumulate(proportions))):
            bounds.append(min(int(rows * share), bounds[-1] - 1))
        if bounds[-1] <= 0:
            raise ValueError(f"Couldn't create non-empty splits of {rows} rows as {proportions}.")
        return self._cut(stored, [0, *reversed(bounds)])

    def train_test_split(
        self,
        test_size: float,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        stratify: str | None = None,
    ) -> tuple[Self, Self]:
        """Two materialized Datasets. The second has the last `test_size` rows, or that share.

        With `stratify`, it has that share of each value of the column.
        """
        if isinstance(test_size, bool) or not isinstance(test_size, int | float):
            raise TypeError(f"`test_size` must be int or float, but got {test_size!r}.")
        if test_size <= 0 or (isinstance(test_size, float) and not test_size < 1):
            raise ValueError(
                f"`test_size` must be a share between 0 and 1, or a number of rows, but got "
                f"{test_size}."
            )
        if shuffle and stratify is not None:
            raise ValueError("Cannot specify both 'shuffle=True' and 'stratify'. Shuffle first.")
        check_optional_count("seed", seed, at_least=0)
        source: Any = self
        stored: Stored = (source.random_shuffle(seed=seed) if shuffle else self)._stored()
        rows = stored.num_rows()
        if isinstance(test_size, int) and test_size >= rows:
            raise ValueError(
                f"`test_size` must be smaller than the {rows} rows, but is {test_size}."
            )
        if stratify is not None:
            share = test_size if isinstance(test_size, float) else test_size / rows
            return self._stratified(stored, stratify, share)
        whole = self._derive(stored)
        if isinstance(test_size, float):
            train, test = whole.split_proportionately([1 - test_size])
        else:
            train, test = whole.split_at_indices([rows - test_size])
        return train, test

    def _cut(self, stored: Stored, bounds: list[int]) -> list[Self]:
        # A part with no rows keeps an empty span, which tells its columns.
        nothing = [span.cut(0, 0) for span in stored.spans if span.rows][:1] or stored.spans[:1]
        parts = cut_spans(stored.spans, bounds)
        return [self._derive(replace(stored, spans=tuple(part or nothing))) for part in parts]

    def _stratified(self, stored: Stored, column: str, share: float) -> tuple[Self, Self]:
        """Only the one column comes to this process."""
        stored = replace(stored, spans=tuple(span for span in stored.spans if span.rows))
        labels = blocks.concatenate(self._blocks(Select(stored, None, (column,))))[column]
        encoded = columns.plain(labels).combine_chunks().dictionary_encode(null_encoding="encode")
        codes = encoded.indices.to_numpy()
        counts = np.bincount(codes)
        order = np.argsort(codes, kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts)
        is_test = ranks >= (counts - (counts * share).astype(int))[codes]
        train, test = (self._derive(_Masked(stored, mask)) for mask in (~is_test, is_test))
        return self._derive(train._stored()), self._derive(test._stored())


@dataclass(frozen=True, eq=False)
class _Masked(Unary):
    input: Stored
    mask: NDArray[np.bool_]

    def lower(self) -> Flow:
        spans = self.input.spans
        masks = np.split(self.mask, np.cumsum([span.rows for span in spans])[:-1])
        work = [Work(partial(_keep, mask), [span]) for span, mask in zip(spans, masks, strict=True)]
        return Flow("Stratify", lambda run: work)


def _keep(mask: NDArray[np.bool_], block: Block) -> list[Block]:
    return [blocks.filter(block, pa.array(mask))]


def check_splits(n: int, locality_hints: Sequence[Any] | None) -> None:
    check_count("The number of splits", n)
    if locality_hints and len(locality_hints) != n:
        raise ValueError(f"There are {len(locality_hints)} locality_hints for {n} splits.")
