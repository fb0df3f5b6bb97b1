"""The physical plan: the work that makes blocks, and the transforms that they then pass through."""

from __future__ import annotations

import bisect
import hashlib
import itertools
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import localray
from localray.data.blocks import Block, without_columns
from localray.data.compute import Compute
from localray.data.context import DataContext
from localray.data.user_code import UserCode


class Span(NamedTuple):
    """Some rows of a block in the store. Blocks are split and joined without being copied."""

    ref: localray.ObjectRef[Block]
    start: int
    stop: int
    nbytes: int = 0
    note: Any = None  # That of its Piece.
    origin: Hashable = None  # The key of the Work that it comes from.

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def cut(self, start: int, stop: int) -> Span:
        nbytes = self.nbytes * (stop - start) // max(1, self.rows)
        return Span(self.ref, self.start + start, self.start + stop, nbytes, self.note, self.origin)

    def fetch(self) -> Block:
        return rows_of(localray.get(self.ref), self.start, self.stop)


def rows_of(block: Block | None, start: int, stop: int) -> Block:
    """A block without columns is stored as None, since its pickle would forget its length."""
    if block is None:
        return without_columns(stop - start)
    return block if stop - start == len(block) else block.slice(start, stop - start)


def cut_spans(spans: Sequence[Span], bounds: Sequence[int]) -> list[list[Span]]:
    """The rows between each two neighbouring bounds, as if the spans were one table."""
    starts = [0, *itertools.accumulate(span.rows for span in spans)]
    parts = []
    for start, stop in itertools.pairwise(bounds):
        touched = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
        cuts = (
            spans[i].cut(max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i])
            for i in touched
            if i < len(spans)
        )
        parts.append([span for span in cuts if span.rows > 0])
    return parts


class Piece(NamedTuple):
    """A block that is neither joined nor cut. The note reaches the consumer as `Span.note`."""

    block: Block | None
    note: Any = None


class Work(NamedTuple):
    """One task, which calls `make` with the rows of each span."""

    make: Callable[..., Iterable[Block | Piece]]
    spans: Sequence[Span] = ()
    key: Hashable = None  # It names the input in every run, so that a later one can skip it.


def key_of(description: object) -> str:
    """A key of Work, which is the same in every process and can be the name of a file."""
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:32]


class Run(Protocol):
    """One execution of a Dataset. The flows that are nested in it share its resources and stats."""

    @property
    def context(self) -> DataContext: ...

    @property
    def cpus(self) -> int: ...

    @property
    def nodes(self) -> int: ...

    @property
    def store_bytes(self) -> int: ...

    @property
    def budget(self) -> int:
        """The bytes that a streaming flow may keep in the store."""

    @property
    def default_num_blocks(self) -> int: ...

    def stream(self, flow: Flow, *, in_store: bool = False) -> Generator[Span, None, None]:
        """The results in order, computed no further ahead than the budget allows."""

    def collect(self, flow: Flow, *, in_store: bool = False) -> list[Span]:
        """All results. With `in_store`, even small blocks stay clear of this process."""


@dataclass(frozen=True, eq=False)
class Transform:
    """What each task does to the stream of its blocks: `apply([prepared], [function], blocks)`.

    `prepared` is what `prepare` has returned in the consumer, and `function` is the started `code`.
    """

    name: str
    apply: Callable[..., Iterable[Block | Piece]]
    compute: Compute | None = None  # Without one, it runs wherever its neighbours do.
    code: UserCode | None = None
    prepare: Callable[[Run], Any] | None = None
    inputs: tuple[Flow, ...] = ()  # Those that `prepare` runs, for `explain`.
    min_rows: int | None = None  # Of each task but the last.
    whole_batches: bool = False  # Whether each task gets a multiple of `min_rows`.

    @classmethod
    def per_block(
        cls, name: str, function: Callable[[Block], Block | Piece], compute: Compute | None = None
    ) -> Transform:
        return cls(name, partial(map, function), compute)


@dataclass(frozen=True)
class Head:
    """Ends a flow after so many rows."""

    rows: int


class Spread:
    """Marks the place by which a flow's results must have been split."""


@dataclass(frozen=True, eq=False)
class Flow:
    name: str
    work: Callable[[Run], Iterable[Work | Span]]  # It is drawn from as the budget allows.
    inputs: tuple[Flow, ...] = ()  # Those that `work` runs, for `explain`.
    compute: Compute | None = None
    # The number of spans to cut each result into, before user code or the consumer sees it.
    split: int | Callable[[Run], int] = 1
    steps: tuple[Transform | Head | Spread, ...] = ()
    choose: Callable[[Run], Flow] | None = None
    is_done: Callable[[Hashable], bool] | None = None

    @classmethod
    def of(cls, name: str, spans: Iterable[Span]) -> Flow:
        return cls(name, lambda run: spans)

    @classmethod
    def chosen(
        cls, name: str, choose: Callable[[Run], Flow], inputs: tuple[Flow, ...] = ()
    ) -> Flow:
        """A flow that is picked when it starts. Later steps fuse with the one that is picked."""
        return cls(name, lambda run: (), inputs, choose=choose)

    def then(self, step: Transform | Head | Spread) -> Flow:
        return replace(self, steps=(*self.steps, step))

    def skipping(self, is_done: Callable[[Hashable], bool]) -> Flow:
        """Drop each Work whose key is done. No later task then mixes the rows of two."""
        if any(isinstance(step, Head) for step in self.steps):
            raise ValueError(
                "A Dataset with a limit cannot resume, since it would take other rows."
            )
        return replace(self, is_done=is_done)

    def depending_on(self, origins: Sequence[Hashable]) -> Flow:
        """Its rows will be combined with those of other Work, so its keys change with theirs."""

        def changed(key: Hashable) -> Hashable:
            return None if key is None or None in origins else key_of((key, others))

        def work(run: Run) -> Iterator[Work | Span]:
            for it in self.work(run):
                if isinstance(it, Work):
                    yield it._replace(key=changed(it.key))
                else:
                    yield it._replace(origin=None)

        others = key_of(origins)
        return replace(self, work=work)

    def resolved(self, run: Run) -> Flow:
        if not self.choose:
            return self
        chosen = self.choose(run).resolved(run)
        flow = replace(chosen, steps=(*chosen.steps, *self.steps))
        return flow.skipping(self.is_done) if self.is_done else flow
