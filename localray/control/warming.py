"""Decides when workers are forked from a warm template, and what that has imported.

It goes by evidence: once two workers have imported a slow library, their successors get it
for free.
"""

import itertools

from localray.control.records import Job, Worker
from localray.protocol.specs import Preload
from localray.shipping import runtime_env

_WITNESSES = 2


class _Family:
    """The workers of one job that agree in all that a library reads when it is imported."""

    def __init__(self) -> None:
        self.modules: dict[str, None] = {}
        self.witnesses: set[bytes] = set()  # Those that have imported what `preload` lacks.
        self.preload: Preload | None = None


class Warming:
    def __init__(self) -> None:
        self._families: dict[Job, dict[tuple[str, int], _Family]] = {}
        self._numbers = itertools.count(1)

    def on_imported(self, worker: Worker, env: str, threads: int, modules: list[str]) -> None:
        if modules and worker.job.driver:
            family = self._families.setdefault(worker.job, {}).setdefault((env, threads), _Family())
            known = set(family.preload.modules) if family.preload else set()
            if not known.issuperset(modules):
                family.modules |= dict.fromkeys(modules)
                family.witnesses.add(worker.id)

    def preload_for(self, job: Job, env: str, threads: int) -> Preload | None:
        family = self._families.get(job, {}).get((env, threads))
        if family is None or not runtime_env.allows_preloading(env):
            return None
        if len(family.witnesses) >= _WITNESSES:
            family.witnesses.clear()
            family.preload = Preload(
                next(self._numbers), list(family.modules), job.spec.import_path
            )
        return family.preload

    def forget(self, job: Job) -> None:
        self._families.pop(job, None)
