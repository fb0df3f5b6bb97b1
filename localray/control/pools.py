"""How control groups its workers. `workers.py` moves them in and out."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from localray.control.records import Job, Lease, Node, Worker
from localray.core.resources import CPU, UNIT
from localray.shipping import runtime_env

_STARTS_AT_ONCE = 4  # Each node starts at most this many workers at a time.


class Kind(NamedTuple):
    """Workers of the same kind are interchangeable."""

    node: Node
    job: Job
    generation: int
    env: str
    threads: int
    gpus: tuple[str, ...]
    only_for: Lease | None = None  # This gives each actor a fresh process of its own.

    @property
    def class_name(self) -> str:
        """The actor's class, or "" for the workers of tasks."""
        return self.only_for.demand.name if self.only_for else ""

    @property
    def line(self) -> tuple[Job, str, int, str]:
        """Pools that agree in this are held up by the same things, so they start in turn."""
        return self.job, self.env, self.threads, self.class_name

    def shares_template(self, other: Kind) -> bool:
        return (self.job, self.env, self.threads) == (other.job, other.env, other.threads)


class Build:
    """The building of an environment on a node. It may take minutes, so one worker starts first."""

    def __init__(self, env: str) -> None:
        self.is_done = not runtime_env.needs_building(env)
        self.workers: set[Worker] = set()


class Pool:
    """The workers of one kind, and the leases that wait for one."""

    def __init__(self, kind: Kind, build: Build, node_workers: NodeWorkers) -> None:
        self.kind = kind
        self.node = kind.node
        self.job = kind.job
        self.build = build
        self.node_workers = node_workers
        self.waiting: OrderedDict[Lease, None] = OrderedDict()
        self.starting: dict[Worker, None] = {}
        self.started: dict[Worker, None] = {}
        self.idle: dict[Worker, None] = {}  # The most recently used comes last.
        self.failures = 0  # How many starts in a row have failed.
        self.last_failure = ""
        self.paused_until = 0.0

    @property
    def is_building(self) -> bool:
        return not self.build.is_done

    def may_start_another(self) -> bool:
        if self.is_building:
            return not self.build.workers
        room = _STARTS_AT_ONCE - len(self.node_workers.starting)
        if room <= 0 or self._count_first_loaders() >= _STARTS_AT_ONCE:
            return False
        # Workers that wait for a template use no CPU, so they hold up only those that would too.
        delayed = sum(
            kind.shares_template(self.kind) for kind in self.node_workers.delayed.values()
        )
        return delayed < room

    def _count_first_loaders(self) -> int:
        return sum(
            kind.class_name == self.kind.class_name and kind.shares_template(self.kind)
            for kind, _ in self.node_workers.first_loaders.values()
        )


class NodeWorkers:
    """The idle and the starting workers of one node, whose limits apply across all of its pools."""

    def __init__(self, node: Node) -> None:
        self.most_idle = max(1, node.resource_pool.ledger.total.get(CPU, 0) // UNIT)
        self.idle: dict[Worker, float] = {}  # When each became idle, with the latest last.
        self.starting: dict[Worker, float] = {}  # Until when each counts towards _STARTS_AT_ONCE.
        self.delayed: dict[Worker, Kind] = {}  # These wait for a warm template to be ready.
        # These actors are the first to load their class, each with a time limit. The other actors
        # of that class wait for them, or with a slow import all would start before any template.
        self.first_loaders: dict[Worker, tuple[Kind, float]] = {}
        self.lacking_workers: OrderedDict[Hashable, OrderedDict[Pool, None]] = OrderedDict()

    def add_lacking(self, pool: Pool) -> None:
        self.lacking_workers.setdefault(pool.kind.line, OrderedDict())[pool] = None

    def remove_lacking(self, pool: Pool) -> None:
        if line := self.lacking_workers.get(pool.kind.line):
            line.pop(pool, None)
            if not line:
                del self.lacking_workers[pool.kind.line]

    def next_to_start(self, moment: float) -> Pool | None:
        """A pool that lacks a worker and may start one now. The lines take turns."""
        found, sated = None, []
        for line in self.lacking_workers.values():
            for pool in line:
                if len(pool.starting) >= len(pool.waiting):
                    sated.append(pool)
                elif pool.paused_until <= moment:
                    found = pool if pool.may_start_another() else None
                    break
            if found or len(self.starting) >= _STARTS_AT_ONCE:
                break
        for pool in sated:
            self.remove_lacking(pool)
        if found:
            self.lacking_workers.move_to_end(found.kind.line)
        return found

    def drop_expired(self, moment: float) -> None:
        self.starting = {w: until for w, until in self.starting.items() if until > moment}
        self.first_loaders = {
            w: (kind, until) for w, (kind, until) in self.first_loaders.items() if until > moment
        }
