"""Which of a trial's checkpoints are worth keeping."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from localray.training.checks import check_count, check_mode
from localray.training.scores import score


@dataclass
class CheckpointConfig:
    """Which checkpoints a trial keeps, and when a class trainable writes one.

    The latest checkpoint is kept even when it is not among the best, for a retry to start from.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str | None = "max"
    checkpoint_frequency: int | None = 0
    checkpoint_at_end: bool | None = None

    def __post_init__(self) -> None:
        if self.num_to_keep is not None:
            check_count("num_to_keep", self.num_to_keep, at_least=1)
        check_mode(self.checkpoint_score_order, "checkpoint_score_order")
        check_count("checkpoint_frequency", self.checkpoint_frequency or 0, at_least=0)


class SavedCheckpoint(NamedTuple):
    name: str  # The name of the checkpoint's directory, which is inside the trial's.
    metrics: dict[str, Any]  # The result that was reported with it, without the config.


def surplus(saved: list[SavedCheckpoint], config: CheckpointConfig) -> list[SavedCheckpoint]:
    """The checkpoints to delete. `saved` is oldest first, and its last one is always kept."""
    if config.num_to_keep is None or len(saved) <= config.num_to_keep:
        return []
    worst = worst_first(saved, config)[: -config.num_to_keep]
    return [each for each in worst if each is not saved[-1]]


def best(saved: list[SavedCheckpoint], config: CheckpointConfig) -> list[SavedCheckpoint]:
    """Those that are kept on their merit, and not just for being the latest. The best is last."""
    return worst_first(saved, config)[-(config.num_to_keep or 0) :]


def worst_first(saved: list[SavedCheckpoint], config: CheckpointConfig) -> list[SavedCheckpoint]:
    """Without a `checkpoint_score_attribute`, the older of two counts as the worse."""
    if not (metric := config.checkpoint_score_attribute):
        return saved
    sign = -1 if config.checkpoint_score_order == "min" else 1

    def merit(checkpoint: SavedCheckpoint) -> float:
        value = score(checkpoint.metrics, metric)
        return -math.inf if value is None else sign * value

    return sorted(saved, key=merit)
