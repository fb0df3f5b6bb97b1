"""The backends of a collective group, and the ways to combine values."""

from __future__ import annotations

from enum import Enum

__all__ = ["Backend", "ReduceOp"]


class Backend:
    """The names of the backends. `Backend("gloo")` checks a name, and returns `Backend.GLOO`."""

    NCCL = "NCCL"
    GLOO = "GLOO"

    def __new__(cls, name: str) -> str:  # type: ignore[misc]
        backend = name.upper().removeprefix("TORCH_") if isinstance(name, str) else None
        if backend not in (cls.NCCL, cls.GLOO):
            raise ValueError(
                f"Unrecognized backend: {name!r}. Use 'gloo' for CPUs, or 'nccl' for GPUs."
            )
        return backend


class ReduceOp(Enum):
    """How the ranks' values are combined, element by element."""

    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3
