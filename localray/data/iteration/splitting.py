"""Deals the rows of one run to several consumers, epoch after epoch.

The deal depends only on the order of the rows, and not on who asks first, so a seed repeats it.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

from localray.data.flow import Span, cut_spans
from localray.data.methods.base import DatasetBase
from localray.data.task import logger

ODD_ROW = "odd row"  # The note of a last row that only some consumers get.
# A consumer waits while another has more than this many bytes and rounds to catch up on.
_LAG_BYTES, _LAG_ROUNDS = 2**26, 2
_PATIENCE = 30.0  # Seconds after its last request, past which a consumer is not waited for.
_LOOK = 1.0  # Seconds between two looks at whether a consumer that others wait for has died.


def deal(spans: Iterable[Span], n: int, equal: bool) -> Iterator[list[list[Span]]]:
    """Rounds in which each consumer gets as many rows as the others, about one block."""
    held: list[Span] = []
    for span in spans:
        held += [span] if span.rows else []
        if len(held) >= n:
            rows = sum(span.rows for span in held)
            *shares, held = cut_spans(held, [*(i * (rows // n) for i in range(n + 1)), rows])
            yield shares
    each, extra = divmod(sum(span.rows for span in held), n)
    shares = cut_spans(held, [i * each + (0 if equal else min(i, extra)) for i in range(n + 1)])
    for share in shares[: 0 if equal else extra]:
        even, (odd,) = cut_spans(share, [0, each, each + 1])
        share[:] = [*even, odd._replace(note=ODD_ROW)]
    yield shares


class _Pass(NamedTuple):
    epoch: int
    process: str  # The id of the worker or driver that reads it.


class Coordinator:
    """An actor with a thread for each consumer. It runs the Dataset once for each epoch."""

    def __init__(self, dataset: DatasetBase, n: int, equal: bool) -> None:
        self._dataset, self._n, self._equal = dataset, n, equal
        self._lock = threading.Lock()
        self._epochs: dict[int, _Epoch] = {}
        self._latest = [_Pass(-1, "")] * n  # The pass that each consumer began last.

    def begin(self, split: int, process: str) -> int:
        self.leave(split, self._latest[split].epoch)
        with self._lock:
            number = self._latest[split].epoch + 1
            self._latest[split] = _Pass(number, process)
            if number not in self._epochs:
                self._epochs[number] = _Epoch(self._dataset, number, self._latest, self._equal)
        return number

    def take(self, split: int, number: int) -> list[Span] | None:
        """The consumer's next rows, or None at the end."""
        if number != self._latest[split].epoch or not (epoch := self._epochs.get(number)):
            raise RuntimeError(
                f"Split {split} has begun another pass. Each iterator of streaming_split() serves "
                "one loop at a time."
            )
        return epoch.take(split)

    def leave(self, split: int, number: int) -> None:
        if (epoch := self._epochs.get(number)) and epoch.leave(split):
            self._epochs.pop(number, None)

    def ask(self, method: str) -> Any:
        return getattr(self._dataset, method)()

    def __ray_shutdown__(self) -> None:
        for number in list(self._epochs):
            for split in range(self._n):
                self.leave(split, number)


class _Epoch:
    def __init__(self, dataset: DatasetBase, number: int, latest: list[_Pass], equal: bool) -> None:
        """The coordinator keeps `latest` up to date."""
        n = len(latest)
        self._number, self._latest = number, latest
        self._dead: set[str] = set()  # Of the processes in `latest`, at the last look.
        self._looked_at = time.monotonic()
        self._abandoned = threading.Event()
        self._spans: Generator[Span, None, None] = dataset._spans(left=self._abandoned)
        self._rounds = deal(self._spans, n, equal)
        self._changed = threading.Condition()
        # Those of the consumers that have not left.
        self._queues: dict[int, deque[list[Span]]] = {split: deque() for split in range(n)}
        self._asked_at = [time.monotonic()] * n
        self._is_dealing = self._is_over = self._has_warned = False
        self._error: BaseException | None = None

    def take(self, split: int) -> list[Span] | None:
        while True:
            with self._changed:
                self._asked_at[split] = time.monotonic()
                if queue := self._queues.get(split):
                    self._changed.notify_all()
                    return queue.popleft()
                if self._error:
                    raise self._error
                if self._is_over or queue is None:
                    return None
                if self._is_dealing or self._must_wait():
                    self._changed.wait(_LOOK)
                    continue
                self._is_dealing = True
            self._deal()

    def leave(self, split: int) -> bool:
        """Returns whether all have left, which ends the run."""
        with self._changed:
            self._queues.pop(split, None)
            self._changed.notify_all()
            if self._queues:
                return False
            self._abandoned.set()
            if not self._is_dealing:  # Otherwise the thread that deals sees the event.
                self._spans.close()
            return True

    def _deal(self) -> None:
        """The lock is free meanwhile, so that the others can take what they have."""
        shares, error = None, None
        try:
            shares = next(self._rounds, None)
        except Exception as raised:
            error = raised
        with self._changed:
            self._is_dealing, self._is_over, self._error = False, shares is None, error
            for split, queue in self._queues.items() if shares else ():
                assert shares
                queue.append(shares[split])
            if not self._queues:
                self._spans.close()
            self._changed.notify_all()

    def _behind(self) -> list[int]:
        return [
            split
            for split, queue in self._queues.items()
            if len(queue) >= _LAG_ROUNDS
            and sum(span.nbytes for share in queue for span in share) > _LAG_BYTES
            and self._latest[split].process not in self._dead
        ]

    def _look_for_the_dead(self) -> None:
        """Rows of a pass that a dead consumer had not begun stay, since a successor may come."""
        from localray.util import state

        passes = self._latest[:]  # Taken first, so that the list below cannot be older.
        living = {it.worker_id for it in state.list_workers(limit=sys.maxsize) if it.is_alive}
        self._dead = {it.process for it in passes if it.process} - living
        self._looked_at = time.monotonic()
        for split, (epoch, process) in enumerate(passes):
            if epoch == self._number and process in self._dead and split in self._queues:
                del self._queues[split]
                logger.warning(
                    f"The process that read split {split} has died. The others go on, and nobody "
                    "gets the rest of its rows in this pass."
                )

    def _must_wait(self) -> bool:
        if behind := self._behind():
            heard = min(self._asked_at[split] for split in behind)
            if time.monotonic() - max(heard, self._looked_at) >= _LOOK:
                self._look_for_the_dead()
                behind = self._behind()
        if any(time.monotonic() - self._asked_at[split] < _PATIENCE for split in behind):
            return True
        if behind and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"Nobody has read the splits {behind} for {_PATIENCE:.0f} seconds. The others go "
                "on, and the unread rows stay in the object store. Read all splits at once."
            )
        return False
