"""The names under which older training functions reach their trial or their rank."""

from __future__ import annotations

from localray.train.functions import get_context, get_dataset_shard
from localray.training.resources import PlacementGroupFactory
from localray.training.session import current, get_checkpoint, report

__all__ = [
    "get_checkpoint",
    "get_dataset_shard",
    "get_experiment_name",
    "get_local_rank",
    "get_local_world_size",
    "get_node_rank",
    "get_trial_dir",
    "get_trial_id",
    "get_trial_name",
    "get_trial_resources",
    "get_world_rank",
    "get_world_size",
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


def get_world_rank() -> int:
    """This worker's number, from 0."""
    return get_context().get_world_rank()


def get_world_size() -> int:
    """The number of workers."""
    return get_context().get_world_size()


def get_local_rank() -> int:
    """This worker's number among those on its node."""
    return get_context().get_local_rank()


def get_local_world_size() -> int:
    """The number of workers on this node."""
    return get_context().get_local_world_size()


def get_node_rank() -> int:
    """This node's number among those that have workers."""
    return get_context().get_node_rank()
