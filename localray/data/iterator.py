"""Passes over the rows of a Dataset, or over one consumer's share of them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeVar

import localray
from localray.data.blocks import Row
from localray.data.context import DataContext
from localray.data.flow import Span
from localray.data.iteration import tensors
from localray.data.iteration.batches import Batches, Rows
from localray.data.iteration.splitting import Coordinator
from localray.data.methods.results import ResultMethods
from localray.data.methods.splits import check_splits
from localray.data.schema import Schema
from localray.data.sources import Stored
from localray.exceptions import RayError, RayTaskError
from localray.util.pools.runtime_watch import RuntimeWatch
from localray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

R = TypeVar("R")

_POLL = 0.1  # Seconds between two looks at whether the loop has ended.


class _Loops:
    """What a Dataset and a DataIterator both offer."""

    def _pass(self, left: threading.Event) -> Generator[Span, None, None]:
        raise NotImplementedError

    def iter_rows(self) -> Iterable[Row]:
        """The rows, computed as they are needed. Each loop over it is a new pass."""
        return Rows(self._pass)

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
    ) -> Iterable[Any]:
        """The rows in batches, computed as they are needed. Each loop over it is a new pass.

        A thread prepares at least `prefetch_batches` ahead. With `local_shuffle_buffer_size`, each
        row is drawn at random from at least so many.
        """
        shuffle = local_shuffle_buffer_size, local_shuffle_seed
        return Batches(self._pass, prefetch_batches, batch_size, batch_format, drop_last, *shuffle)

    def iter_torch_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        pin_memory: bool = False,
    ) -> Iterable[Any]:
        """As `iter_batches`, with dicts of tensors, or what `collate_fn` makes of each batch.

        `dtypes` is one torch dtype, or a dict of them by column. The device "auto" is the CPU.
        """
        collate = tensors.collator(dtypes, device, collate_fn, pin_memory)
        shuffle = local_shuffle_buffer_size, local_shuffle_seed
        format = getattr(collate_fn, "_batch_format", "numpy")
        # torch has no read-only tensors, so each gets memory of its own.
        return Batches(
            self._pass, prefetch_batches, batch_size, format, drop_last, *shuffle, collate, True
        )


class DataIterator(_Loops):
    """Makes passes over a Dataset. It can be sent to a task or an actor."""

    def __init__(self, dataset: ResultMethods) -> None:
        self._dataset = dataset

    def materialize(self) -> Any:
        """Make one pass, and return a Dataset of its rows, which the object store holds."""
        spans = tuple(span._replace(note=None) for span in self._pass(threading.Event()))
        return self._dataset._derive(Stored("materialized", spans))

    def schema(self) -> Schema | None:
        """The columns and their types."""
        return self._dataset.schema()

    def stats(self) -> str:
        """Where the time of the latest pass went."""
        return self._dataset.stats()

    def get_context(self) -> DataContext:
        """The settings of its Dataset."""
        return self._dataset._context

    def __repr__(self) -> str:
        return f"DataIterator({self._dataset!r})"

    def __iter__(self) -> Any:
        raise TypeError("A DataIterator is not iterable. Use iter_rows() or iter_batches().")

    def _pass(self, left: threading.Event) -> Generator[Span, None, None]:
        return self._dataset._spans(left=left)


class _SplitIterator(DataIterator):
    def __init__(self, empty: ResultMethods, coordinator: Any, split: int, n: int) -> None:
        super().__init__(empty)  # Only the coordinator needs the plan, which may be large.
        self._coordinator, self._split, self._n = coordinator, split, n

    def schema(self) -> Schema | None:
        return _answer(self._coordinator.ask.remote("schema"))  # type: ignore[no-any-return]

    def stats(self) -> str:
        return str(_answer(self._coordinator.ask.remote("stats")))

    def world_size(self) -> int:
        """The number of splits."""
        return self._n

    def __repr__(self) -> str:
        return f"DataIterator(split {self._split} of {self._n})"

    def _pass(self, left: threading.Event) -> Generator[Span, None, None]:
        with contextlib.closing(self._shares(left)) as shares:
            for share in shares:
                yield from share

    def _shares(self, left: threading.Event) -> Generator[list[Span], None, None]:
        """This split's part of each round of the deal."""
        runtime, process = RuntimeWatch(), localray.get_runtime_context().get_worker_id()
        place = self._split, _answer(self._coordinator.begin.remote(self._split, process))
        try:
            while not left.is_set():
                asked = self._coordinator.take.remote(*place)
                while not localray.wait([asked], timeout=_POLL)[0]:
                    if left.is_set():
                        asked.future()  # Its error, if it has one, is nobody's concern now.
                        return
                if (spans := _answer(asked)) is None:
                    return
                yield spans
        finally:
            if runtime.is_connected:
                with contextlib.suppress(RayError):
                    localray.get(self._coordinator.leave.remote(*place))


class IterationMethods(_Loops, ResultMethods):
    def iterator(self) -> DataIterator:
        """A DataIterator over all rows."""
        return DataIterator(self)

    def streaming_split(
        self, n: int, *, equal: bool = False, locality_hints: Sequence[Any] | None = None
    ) -> list[DataIterator]:
        """`n` iterators that share each pass, for consumers that read at the same time.

        Their numbers of rows differ by at most one. With `equal` they do not differ, and up to
        `n - 1` rows are dropped. `locality_hints` have no effect.
        """
        check_splits(n, locality_hints)
        # A consumer that leaves may still have a request under way, and another may ask for stats.
        actor_class: Any = localray.remote(num_cpus=0, max_concurrency=3 * n + 1)(Coordinator)
        context = localray.get_runtime_context()
        if not context.should_capture_child_tasks_in_placement_group:
            # It cannot move, so on another node it would hold up a drain, and die with that.
            here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=True)
            actor_class = actor_class.options(scheduling_strategy=here)
        coordinator = actor_class.remote(self, n, equal)
        empty = self._derive(Stored("split", ()))
        return [_SplitIterator(empty, coordinator, split, n) for split in range(n)]

    def _pass(self, left: threading.Event) -> Generator[Span, None, None]:
        return self._spans(left=left)


def _answer(ref: localray.ObjectRef[R]) -> R:
    """The error of a step is raised as if this process had run the Dataset."""
    try:
        return localray.get(ref)
    except RayTaskError as error:
        if isinstance(error.cause, RayError):
            raise error.cause from None
        raise
