"""The keys that Tune adds to each result."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any

import localray

# The keys of a result that go on counting from a checkpoint.
TOTALS = ("training_iteration", "time_total_s", "timesteps_total", "episodes_total")


def totals_of(result: Mapping[str, Any]) -> dict[str, Any]:
    return {name: result[name] for name in TOTALS if name in result}


class Meter:
    """Counts a trial's steps and seconds in one process. `before` has its checkpoint's totals."""

    def __init__(self, trial_id: str, before: Mapping[str, Any]) -> None:
        self.steps = 0
        self._seconds = 0.0
        self._before = before
        self._counts: dict[str, float] = {}
        self._who = {
            "trial_id": trial_id,
            "pid": os.getpid(),
            "hostname": os.uname().nodename,
            "node_ip": localray.util.get_node_ip_address(),
        }

    def identity(self) -> dict[str, Any]:
        """What can be said of a trial that has taken no step."""
        return {"timestamp": int(time.time()), "date": _date(), **self._who}

    def readings(self) -> dict[str, Any]:
        return {
            "time_total_s": self._before.get("time_total_s", 0) + self._seconds,
            "time_since_restore": self._seconds,
            "iterations_since_restore": self.steps,
        }

    def add_step(self, metrics: dict[str, Any], seconds: float) -> None:
        """Count a step, and add the keys. The trial's own values win where that is safe."""
        own = metrics.setdefault("time_this_iter_s", seconds)
        self.steps += 1
        self._seconds += own if isinstance(own, int | float) else seconds
        before = self._before
        metrics.setdefault("timestamp", int(time.time()))
        metrics.setdefault("done", False)
        metrics.setdefault("training_iteration", before.get("training_iteration", 0) + self.steps)
        metrics["date"] = _date()
        metrics.setdefault("time_total_s", before.get("time_total_s", 0) + self._seconds)
        metrics.update(self._who)
        metrics["time_since_restore"] = self._seconds
        metrics["iterations_since_restore"] = self.steps
        for unit in ("timesteps", "episodes"):
            if (count := metrics.get(f"{unit}_this_iter")) is not None:
                self._counts[unit] = self._counts.get(unit, 0) + count
            if unit in self._counts:
                total = f"{unit}_total"
                metrics.setdefault(total, before.get(total, 0) + self._counts[unit])
        if "timesteps" in self._counts:
            metrics["timesteps_since_restore"] = self._counts["timesteps"]


def _date() -> str:
    return time.strftime("%Y-%m-%d_%H-%M-%S")
