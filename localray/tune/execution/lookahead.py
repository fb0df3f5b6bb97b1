"""Lets a later trial go first, if it can reuse a process that the next one cannot."""

from __future__ import annotations

from collections.abc import Callable

from localray.tune.execution.ledger import Ledger
from localray.tune.execution.pool import Pool
from localray.tune.trial import Trial


class Lookahead:
    """Looks at `reach` pending trials at most, and lets fewer than that overtake any one."""

    def __init__(self, ledger: Ledger, pool: Pool, create: Callable[[], bool], reach: int) -> None:
        self._ledger = ledger
        self._pool = pool
        self._create = create
        self._reach = reach
        self._waiting: Trial | None = None
        self._overtaken = 0  # How many trials have gone before the one that is waiting.

    def choose(self, next_trial: Trial) -> Trial:
        if not self._pool.has_spares or self._pool.has_spare_for(next_trial):
            return next_trial
        if next_trial is not self._waiting:
            self._waiting, self._overtaken = next_trial, 0
        if self._overtaken + 1 < self._reach and (other := self._find()):
            self._overtaken += 1
            return other
        return next_trial

    def _find(self) -> Trial | None:
        pending = [trial for trial in self._ledger.live if trial.status == Trial.PENDING]
        for position in range(self._reach):
            if position == len(pending):
                if not self._create():
                    break
                pending.append(self._ledger.trials[-1])
            if self._pool.has_spare_for(pending[position]):
                return pending[position]
        return None
