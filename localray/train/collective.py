"""Meetings of all ranks, through the driver. They suit settings and signals, and not tensors."""

from __future__ import annotations

from typing import TypeVar

from localray.train.functions import worker_session

T = TypeVar("T")

__all__ = ["barrier", "broadcast_from_rank_zero"]


def barrier() -> None:
    """Wait until every rank has called this. It raises if one has returned instead."""
    worker_session("barrier").meet("barrier", None)


def broadcast_from_rank_zero(data: T) -> T:
    """Wait until every rank has called this, and return a copy of what rank 0 gave."""
    copy: T = worker_session("broadcast_from_rank_zero").meet("broadcast_from_rank_zero", data)
    return copy
