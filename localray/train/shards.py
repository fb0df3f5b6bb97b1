"""A worker's share of a Dataset: as many batches as every other's, and a place to go on from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from localray.data import blocks
from localray.data.blocks import Block
from localray.data.flow import Span
from localray.data.iteration.batches import Batches, Rows
from localray.data.iteration.splitting import ODD_ROW
from localray.data.iterator import DataIterator
from localray.train.devices import get_device

_logger = logging.getLogger("localray.train")

_STATE_VERSION = 1


@dataclasses.dataclass
class _Place:
    """How far a pass has been read. Rows count as batches of one."""

    epoch: int = 0
    batches: int = 0
    batch_size: int | None = None


class Shard(DataIterator):
    """The DataIterator that `get_dataset_shard` returns."""

    def __init__(self, iterator: DataIterator, world_size: int) -> None:
        super().__init__(iterator._dataset)
        self.passes = 0  # It counts the passes that have begun in this process.
        self.is_split = hasattr(iterator, "world_size")
        self._iterator, self._world_size = iterator, world_size
        # If a loaded state puts this in the middle of a pass, the next loop resumes that pass.
        self._place = _Place()
        self._is_resuming = False

    def schema(self) -> Any:
        return self._iterator.schema()

    def stats(self) -> str:
        return self._iterator.stats()

    def world_size(self) -> int:
        """The number of workers."""
        return self._world_size

    def __repr__(self) -> str:
        return repr(self._iterator)

    def state_dict(self) -> dict[str, Any]:
        """How far the loop has read, as JSON. One rank's state serves all, as they keep in step."""
        return {"version": _STATE_VERSION, "world_size": self._world_size, **vars(self._place)}

    def resume_from(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or state.get("version") != _STATE_VERSION:
            raise ValueError(f"state_dict must come from a shard's state_dict(), but is {state!r}.")
        place = _Place(state["epoch"], state["batches"], state["batch_size"])
        if place.batches and state["world_size"] != self._world_size:
            _logger.warning("The number of workers has changed, so this pass starts over.")
            place.batches = 0
        self._place, self._is_resuming = place, True

    def iter_rows(self) -> Iterable[Any]:
        return _Passes(functools.partial(self._read, Rows(self._pass), 1))

    @functools.wraps(DataIterator.iter_batches)
    def iter_batches(self, **options: Any) -> Iterable[Any]:
        return self._in_step(super().iter_batches(**options))

    @functools.wraps(DataIterator.iter_torch_batches)
    def iter_torch_batches(self, **options: Any) -> Iterable[Any]:
        if options.get("device", "auto") == "auto":
            options["device"] = "auto" if (device := get_device()).type == "cpu" else device
        return self._in_step(super().iter_torch_batches(**options))

    def _pass(self, left: threading.Event) -> Generator[Span, None, None]:
        self._begin_pass()
        return self._iterator._pass(left)

    def _begin_pass(self) -> None:
        if (loaders := sys.modules.get("torch.utils.data")) and loaders.get_worker_info():
            raise RuntimeError(
                "A dataset shard cannot be read in a DataLoader's worker process. Give the loader "
                "num_workers=0, or use iter_torch_batches(), which prefetches by itself."
            )
        self.passes += 1

    def _in_step(self, batches: Any) -> Iterable[Any]:
        return _Passes(functools.partial(self._read, batches, batches.size))

    def _read(self, source: Batches | Rows, size: int | None) -> Generator[Any, None, None]:
        old = self._place
        if not self._is_resuming:
            old = _Place(old.epoch + bool(old.batches))  # A loop that was left ends its pass.
        rows = old.batches * (old.batch_size or 0)
        place = self._place = _Place(old.epoch, rows // size if size else old.batches, size)
        self._is_resuming = False
        # On resuming, the rows that were already read are skipped without being fetched. That is
        # impossible with a shuffle buffer or without a batch size, where only making the batches
        # shows which rows those were.
        is_direct = bool(size) and not getattr(source, "shuffle_buffer_size", None)
        odd_rows: list[Span] = []
        spans = functools.partial(self._even_spans, odd_rows, rows if is_direct else 0)
        if size is None and hasattr(self._iterator, "_shares"):
            spans = functools.partial(self._whole_shares, odd_rows)
        if isinstance(source, Batches):
            source = _EvenBatches(**{**vars(source), "spans": spans}, odd_rows=odd_rows)
        else:
            source = Rows(spans)
        with contextlib.closing(iter(source)) as items:
            for item in itertools.islice(items, 0 if is_direct else place.batches, None):
                place.batches += 1
                yield item
        self._place = _Place(place.epoch + 1)

    def _even_spans(
        self, odd_rows: list[Span], skipped: int, left: threading.Event
    ) -> Generator[Span, None, None]:
        """Yield as many rows as every other rank gets. A row beyond that goes to `odd_rows`."""
        with contextlib.closing(self._pass(left)) as spans:
            for span in spans:
                if span.note == ODD_ROW:
                    odd_rows.append(span)
                elif skipped < span.rows:
                    yield span.cut(skipped, span.rows) if skipped else span
                skipped = max(0, skipped - span.rows)

    def _whole_shares(
        self, odd_rows: list[Span], left: threading.Event
    ) -> Generator[Any, None, None]:
        """Yield each share as one batch.

        Without a batch size each block would be a batch. Equal shares may have different numbers of
        blocks, so the ranks would take different numbers of steps.
        """
        self._begin_pass()
        with contextlib.closing(self._iterator._shares(left)) as shares:  # type: ignore[attr-defined]
            for share in shares:
                odd_rows += [span for span in share if span.note == ODD_ROW]
                yield _Share([span for span in share if span.rows and span.note != ODD_ROW])


class _Share(NamedTuple):
    """Several spans that are read as one."""

    spans: list[Span]

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def fetch(self) -> Block:
        return blocks.concatenate([span.fetch() for span in self.spans])


@dataclasses.dataclass(frozen=True)
class _Passes:
    """Each loop over it is a new pass."""

    begin: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.begin()


@dataclasses.dataclass(frozen=True)
class _EvenBatches(Batches):
    """Adds the odd row to the last batch, since a batch of its own would be an extra step."""

    odd_rows: list[Span] = dataclasses.field(default_factory=list)

    def _whole_batches(self, stream: Iterable[Block]) -> Iterator[Block]:
        last = None
        for block in super()._whole_batches(stream):
            if last is not None:
                yield last
            last = block
        if last is None:
            return
        if not self.odd_rows or self.drop_last or self.size == 1:
            yield last
            return
        size = self.size or len(last)
        if start := (len(last) - 1) // size * size:
            yield last.slice(0, start)
        yield blocks.concatenate([blocks.part(last, start), self.odd_rows[0].fetch()])

    def _converted(self, block: Block) -> list[Any]:
        has_odd_row = self.size != 1 and len(block) - 1 == self.size
        whole = dataclasses.replace(self, size=len(block)) if has_odd_row else self
        return Batches._converted(whole, block)
