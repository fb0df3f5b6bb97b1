"""How an engine's speed-up depends on the size of its tasks."""

from itertools import pairwise
from typing import TypeAlias

# Microseconds of work in a task, rising, each with its share of the ideal speed-up.
Curve: TypeAlias = list[tuple[float, float]]


def crossing(curve: Curve) -> float | None:
    """The size from which the share stays above a half, if that is between two measured ones."""
    if curve[-1][1] < 0.5:
        return None
    for (large, high), (small, low) in pairwise(reversed(curve)):
        if low < 0.5:  # Along the straight line that the chart draws, on its logarithmic axis.
            return small * (large / small) ** ((0.5 - low) / (high - low))
    return None


def half_way(curve: Curve) -> str:
    """The crossing in words."""
    if size := crossing(curve):
        return duration(size)
    (smallest, _), (largest, best) = curve[0], curve[-1]
    return f"over {duration(largest)}" if best < 0.5 else f"under {duration(smallest)}"


def duration(microseconds: float) -> str:
    rounded = float(f"{microseconds:.2g}")
    return f"{rounded:g} µs" if rounded < 1000 else f"{rounded / 1000:g} ms"
