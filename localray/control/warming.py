"""Decides which workers are forked from a warm template, and what that template imports.

Control goes by evidence: once two workers have imported a slow library, the workers that follow
them start with it already imported. An environment's `preload_modules` need no evidence.
"""

import itertools
from collections import Counter

from localray.control.recent import Recent, footprint
from localray.control.records import Job, Worker
from localray.protocol.specs import Preload
from localray.shipping import runtime_env

_IMPORTERS_NEEDED = 2
# What is forgotten beyond these limits is only learned again.
_FAMILIES_KEPT = _CLASSES_KEPT = 1000


class _Family:
    """The workers of one job that agree in all that a library reads when it is imported."""

    def __init__(self, id: int) -> None:
        self.id = id
        # Modules are only ever appended, because daemons build each template on the one before.
        self.modules: dict[str, None] = {}
        self.importers: set[bytes] = set()  # The workers that imported what `preload` lacks.
        self.preload: Preload | None = None
        self.class_loads: Counter[str] = Counter()  # How many actors have loaded each class.


class Warming:
    def __init__(self) -> None:
        self._families: Recent[tuple[Job, str, int], _Family] = Recent(_FAMILIES_KEPT)
        self._family_ids = itertools.count(1)

    def on_imported(self, worker: Worker, env: str, threads: int, modules: list[str]) -> None:
        if not (modules and worker.job.driver):
            return
        family = self._family(worker.job, env, threads)
        if not set(family.preload.modules if family.preload else ()).issuperset(modules):
            family.modules |= dict.fromkeys(modules)
            if len(family.importers) < _IMPORTERS_NEEDED:
                family.importers.add(worker.id)

    def on_class_loaded(self, job: Job, env: str, threads: int, name: str) -> None:
        if job.driver:
            class_loads = self._family(job, env, threads).class_loads
            if len(class_loads) >= _CLASSES_KEPT:
                class_loads.clear()
            class_loads[name] += 1

    def is_new_class(self, job: Job, env: str, threads: int, name: str) -> bool:
        """Whether the imports of this actor class may yet lead to a warmer template."""
        family = self._families.get((job, env, threads))
        is_known = family is not None and family.class_loads[name] >= _IMPORTERS_NEEDED
        return not is_known and job.driver is not None and runtime_env.allows_preloading(env)

    def preload_for(self, job: Job, env: str, threads: int) -> Preload | None:
        family = self._families.get((job, env, threads))
        if family is None and job.driver and runtime_env.named_preloads(env):
            family = self._family(job, env, threads)
        if family is None or not runtime_env.allows_preloading(env):
            return None
        if len(family.importers) >= _IMPORTERS_NEEDED:
            family.importers.clear()
            family.preload = Preload(family.id, list(family.modules), job.spec.import_path)
        return family.preload

    def forget(self, job: Job) -> None:
        self._families.forget(job)

    def _family(self, job: Job, env: str, threads: int) -> _Family:
        if (family := self._families.get((job, env, threads))) is None:
            family = _Family(next(self._family_ids))
            if named := runtime_env.named_preloads(env):
                family.modules = dict.fromkeys(named)
                family.preload = Preload(family.id, named, job.spec.import_path)
            self._families.add((job, env, threads), family, footprint(env), job)
        return family
