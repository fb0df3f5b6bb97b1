"""Where the time of a run went, and what it skipped."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from localray.data.context import BadInput

MOST_KEPT = 1000  # Of the bad inputs. Later ones are only counted.


@dataclass
class StageStats:
    name: str
    submitted: int = 0
    tasks: int = 0  # That have ended.
    actors: int = 0
    blocks: int = 0
    rows: int = 0
    nbytes: int = 0
    most_held: int = 0  # Bytes of its results that were in the store at one time.
    cpu_seconds: float = 0
    started: float = 0
    ended: float = 0
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # By step.

    def lines(self) -> list[str]:
        actors = f" on {counted(self.actors, 'actor')}" if self.actors else ""
        return [
            f"{self.name}: {self.tasks} tasks executed{actors}, {self.blocks} blocks produced in "
            f"{duration(self.ended - self.started)}",
            f"* Output: {counted(self.rows, 'row')}, {size(self.nbytes)}, of which at most "
            f"{size(self.most_held)} waited at once",
            f"* Remote wall time: {duration(sum(self.seconds.values()))} total",
            *(f"  * {name}: {duration(seconds)}" for name, seconds in self.seconds.items()),
            f"* Remote cpu time: {duration(self.cpu_seconds)} total",
        ]


@dataclass
class RunStats:
    stages: list[StageStats] = field(default_factory=list)
    seconds: float = 0
    consumer_seconds: float = 0  # The part in which the consumer was busy with a result.
    skipped: Counter[str] = field(default_factory=Counter)
    bad_inputs: list[BadInput] = field(default_factory=list)
    name: str = ""  # The Dataset's.

    def describe_skipped(self) -> str:
        return " and ".join(counted(n, f"bad {kind}") for kind, n in self.skipped.items())

    def __str__(self) -> str:
        ran = [stage for stage in self.stages if stage.tasks]
        parts = [f"Operator {n} " + "\n".join(it.lines()) for n, it in enumerate(ran, 1)]
        total = (
            f"Total: {duration(self.seconds)}, of which the consumer was busy for "
            f"{duration(self.consumer_seconds)}"
        )
        skipped = [f"Skipped: {self.describe_skipped()}"] if self.skipped else []
        return "\n\n".join([*parts, total, *skipped]) + "\n"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    return f"{seconds:.2f}s" if seconds >= 1 else f"{max(0, 1000 * seconds):.1f}ms"


def size(nbytes: int) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return counted(nbytes, "byte")
