"""Gets trials to stop at a checkpoint, when their nodes drain or the job is given notice."""

from __future__ import annotations

import math
import time
from weakref import WeakKeyDictionary

from localray.exceptions import RayError, RayTaskError
from localray.tune.execution.pool import Pool
from localray.tune.trial import Trial


class Evacuation:
    """A trial that fits no other node runs on, since it may finish before its node ends."""

    def __init__(self, pool: Pool) -> None:
        self.is_total = False  # Every trial is to stop, and none is to start.
        self._pool = pool
        self._saved_at: WeakKeyDictionary[Trial, float] = WeakKeyDictionary()

    def should_leave(self, trial: Trial) -> bool:
        if self.is_total:
            return True
        return self._pool.deadline(trial) is not None and self._pool.fits_elsewhere(trial)

    def should_save(self, trial: Trial) -> bool:
        """For a trial that stays: at once, and whenever half of the time that was left has gone."""
        if (deadline := self._pool.deadline(trial)) is None or deadline == math.inf:
            return False
        if (now := time.time()) < (self._saved_at.get(trial, -math.inf) + deadline) / 2:
            return False
        self._saved_at[trial] = now
        return True


def was_overtaken(error: RayError) -> bool:
    """Whether the trial's process, or a worker of its trainer, has ended with a drained node.

    The death of any other actor is the trial's failure, since each retry might meet it again.
    """
    if isinstance(error, RayTaskError):
        return bool(getattr(error.cause, "drain_timed_out", False))
    return bool(getattr(error, "preempted", False))
