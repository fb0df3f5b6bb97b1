"""Deals the rows of one run to several consumers, epoch after epoch.

The deal depends only on the order of the rows, and not on who asks first, so a seed repeats it.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from localray.data.flow import Span, cut_spans
from localray.data.methods.base import DatasetBase
from localray.data.task import logger

ODD_ROW = "odd row"  # The note of a last row that only some consumers get.
# A consumer waits while another has more than this many bytes and rounds to catch up on.
_LAG_BYTES, _LAG_ROUNDS = 2**26, 2
_PATIENCE = 30.0  # Seconds after its last request, past which a consumer is not waited for.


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


class Coordinator:
    """An actor with a thread for each consumer. It runs the Dataset once for each epoch."""

    def __init__(self, dataset: DatasetBase, n: int, equal: bool) -> None:
        self._dataset, self._n, self._equal = dataset, n, equal
        self._lock = threading.Lock()
        self._epochs: dict[int, _Epoch] = {}
        self._current = [-1] * n  # The epoch that each consumer began last.

    def begin(self, split: int) -> int:
        self.leave(split, self._current[split])
        with self._lock:
            self._current[split] = number = self._current[split] + 1
            if number not in self._epochs:
                self._epochs[number] = _Epoch(self._dataset, self._n, self._equal)
        return number

    def take(self, split: int, number: int) -> list[Span] | None:
        """The consumer's next rows, or None at the end."""
        if number != self._current[split] or not (epoch := self._epochs.get(number)):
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
    def __init__(self, dataset: DatasetBase, n: int, equal: bool) -> None:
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
                    self._changed.wait(1)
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

    def _must_wait(self) -> bool:
        behind = [
            split
            for split, queue in self._queues.items()
            if len(queue) >= _LAG_ROUNDS
            and sum(span.nbytes for share in queue for span in share) > _LAG_BYTES
        ]
        if any(time.monotonic() - self._asked_at[split] < _PATIENCE for split in behind):
            return True
        if behind and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"Nobody has read the splits {behind} for {_PATIENCE:.0f} seconds. The others go "
                "on, and the unread rows stay in the object store. Read all splits at once."
            )
        return False
