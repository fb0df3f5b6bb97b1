"""Matches the reports of the ranks. Round n is the n-th report of each.

Rounds close in order, and a checkpoint counts once its round has closed. A round normally closes
when every rank has reported or returned, and all uploads have ended. Ranks need not keep in step,
though, so after `patience` seconds a round may close without a rank that lags:

| The round         | The rank                     | It closes once there are     |
|-------------------|------------------------------|------------------------------|
| has no checkpoint | is not rank 0                | later rounds                 |
| has a checkpoint  | has never handed in files    | later checkpoints            |
| has a checkpoint  | has, or is rank 0            | 16 later checkpoints         |

Time alone proves nothing, because the rank may be writing its part of a large checkpoint. In the
second case it is also enough that the rank is held up in a collective. In the first two it is then
*absent*, and no round waits for it until it has caught up.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from localray.train.messages import Part, Reported

_MOST_OPEN_CHECKPOINTS = 16
_MOST_OPEN_ROUNDS = 100_000


@dataclass
class Round:
    index: int
    opened_at: float
    metrics: dict[int, Any] = field(default_factory=dict)  # By rank.
    # A rank's part is None until it is uploaded, and stays None if the upload fails.
    parts: dict[int, Part | None] = field(default_factory=dict)
    uploading: set[int] = field(default_factory=set)
    directory_name: str | None = None
    # A late round holds only the files of one rank, which came after the real round had closed.
    is_late: bool = False
    is_abandoned: bool = False  # The gang failed before all ranks had made this report.

    def add(self, rank: int, report: Reported) -> None:
        self.metrics[rank] = report.metrics
        if report.has_checkpoint:
            self.parts[rank] = None
            self.uploading.add(rank)
            self.directory_name = self.directory_name or report.directory_name

    @property
    def is_whole(self) -> bool:
        """Whether the round has a checkpoint, and every part that was handed in has arrived."""
        return bool(self.parts) and None not in self.parts.values() and not self.is_abandoned


class Rounds:
    def __init__(self, size: int, patience: float) -> None:
        self.counts = [0] * size  # It counts the reports of each rank.
        self.absent: set[int] = set()
        self._patience = patience
        self._returned: set[int] = set()
        self.givers = {0}  # The ranks that are expected to hand in files.
        self._open: deque[Round] = deque()
        # These are the open rounds that have a checkpoint, by index.
        self._with_checkpoint: dict[int, Round] = {}
        self._closed = 0
        # These are the late rounds that are still uploading, by rank and index.
        self._late: dict[tuple[int, int], Round] = {}

    @property
    def oldest_checkpoint(self) -> Round | None:
        """The oldest open round that has a checkpoint."""
        return self._with_checkpoint[min(self._with_checkpoint)] if self._with_checkpoint else None

    def on_report(self, rank: int, report: Reported, now: float) -> int:
        """Add a rank's next report to its round, and return the index of that round."""
        index = self.counts[rank]
        self.counts[rank] += 1
        if report.has_checkpoint:
            self.givers.add(rank)
        if index < self._closed:
            if report.has_checkpoint:
                late = self._late[rank, index] = Round(index, now, is_late=True)
                late.add(rank, report)
            return index
        if index == self._closed + len(self._open):
            self._open.append(Round(index, now))
        round = self._open[index - self._closed]
        round.add(rank, report)
        if report.has_checkpoint:
            self._with_checkpoint[index] = round
        self.absent.discard(rank)
        return index

    def on_upload(self, rank: int, index: int, part: Part | None) -> Round | None:
        """Note that an upload has ended.

        If its round has closed already, return the late round that holds this part alone.
        """
        round = self._late.pop((rank, index), None) or self._with_checkpoint[index]
        round.parts[rank] = part
        round.uploading.remove(rank)
        return round if round.is_late else None

    def on_return(self, rank: int) -> None:
        self._returned.add(rank)

    def behind(self, reports: int) -> list[int]:
        """The ranks that have made fewer reports than this, and may make more."""
        counts = enumerate(self.counts)
        return [rank for rank, count in counts if count < reports and rank not in self._returned]

    def uploaders(self, reports: int) -> set[int]:
        """The ranks that are still uploading files for any of the first `reports` rounds."""
        rounds = itertools.chain(self._with_checkpoint.values(), self._late.values())
        return {rank for round in rounds if round.index < reports for rank in round.uploading}

    def lacking_givers(self, round: Round) -> list[int]:
        """The ranks that hand in files at other times, and took no part in this checkpoint."""
        return sorted(self.givers.difference(round.metrics)) if round.parts else []

    def close_due(self, now: float, is_held_up: Callable[[int], bool]) -> list[Round]:
        closed = []
        while self._open and self._may_close(self._open[0], now, is_held_up):
            closed.append(self._close_first())
        return closed

    def abandon(self) -> list[Round]:
        """Close and return a failed gang's open rounds. Their checkpoints do not count."""
        for round in self._open:
            round.is_abandoned = True
        return [self._close_first() for _ in range(len(self._open))]

    def check_invariants(self) -> None:
        assert self._closed + len(self._open) == max(self.counts)
        assert self._with_checkpoint == {each.index: each for each in self._open if each.parts}
        for round in self._open:
            ranks = {rank for rank, count in enumerate(self.counts) if count > round.index}
            assert round.metrics.keys() == ranks

    def _close_first(self) -> Round:
        self._with_checkpoint.pop(self._closed, None)
        self._closed += 1
        return self._open.popleft()

    def _may_close(self, round: Round, now: float, is_held_up: Callable[[int], bool]) -> bool:
        if round.uploading:
            return False
        if len(round.metrics) == len(self.counts) or len(self._open) > _MOST_OPEN_ROUNDS:
            return True
        missing = self.behind(round.index + 1)
        is_overdue = now - round.opened_at >= self._patience
        needed = self.givers if round.parts else {0}
        if not needed.isdisjoint(missing):
            is_crowded = len(self._with_checkpoint) > _MOST_OPEN_CHECKPOINTS
            return is_overdue and is_crowded
        has_later = len(self._with_checkpoint if round.parts else self._open) > 1
        if is_overdue and (has_later or (round.parts and all(map(is_held_up, missing)))):
            self.absent.update(missing)
        return self.absent.issuperset(missing)
