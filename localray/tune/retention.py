"""Which of a trial's checkpoints are worth keeping."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from localray.tune.config import CheckpointConfig
from localray.tune.nested import flatten


class SavedCheckpoint(NamedTuple):
    name: str  # Of its directory, within the trial's.
    metrics: dict[str, Any]  # The result that it came with, less the config.


def score(metrics: dict[str, Any], metric: str) -> float | None:
    """The metric as a number, or None if it is missing, NaN or no number."""
    try:
        value = metrics[metric] if metric in metrics else flatten(metrics)[metric]
        number = math.nan if isinstance(value, str) else float(value)
    except (KeyError, TypeError, ValueError):
        return None
    return None if math.isnan(number) else number


def surplus(saved: list[SavedCheckpoint], config: CheckpointConfig) -> list[SavedCheckpoint]:
    """Those to delete, of checkpoints given oldest first. Never the latest."""
    if config.num_to_keep is None or len(saved) <= config.num_to_keep:
        return []
    worst_first = saved
    if metric := config.checkpoint_score_attribute:
        sign = -1 if config.checkpoint_score_order == "min" else 1

        def merit(checkpoint: SavedCheckpoint) -> float:
            value = score(checkpoint.metrics, metric)
            return -math.inf if value is None else sign * value

        worst_first = sorted(saved, key=merit)
    return [each for each in worst_first[: -config.num_to_keep] if each is not saved[-1]]
