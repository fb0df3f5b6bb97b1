"""The names under which older training functions reach their trial."""

from __future__ import annotations

from localray.tune.resources import PlacementGroupFactory
from localray.tune.trainable.session import current, get_checkpoint, report

__all__ = [
    "get_checkpoint",
    "get_experiment_name",
    "get_trial_dir",
    "get_trial_id",
    "get_trial_name",
    "get_trial_resources",
    "report",
]


def get_experiment_name() -> str | None:
    """The name of the trial's experiment, or None outside a trial."""
    return session.context.get_experiment_name() if (session := current()) else None


def get_trial_id() -> str | None:
    """The trial's id, or None outside a trial."""
    return session.context.get_trial_id() if (session := current()) else None


def get_trial_name() -> str | None:
    """The trial's name, or None outside a trial."""
    return session.context.get_trial_name() if (session := current()) else None


def get_trial_dir() -> str | None:
    """A local directory for the trial's own files, or None outside a trial."""
    return session.context.get_trial_dir() if (session := current()) else None


def get_trial_resources() -> PlacementGroupFactory | None:
    """What the trial has reserved, or None outside a trial."""
    return session.context.get_trial_resources() if (session := current()) else None
