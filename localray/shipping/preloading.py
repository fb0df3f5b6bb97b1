"""Which libraries a template may import for its workers, and how it imports them safely."""

import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from localray.core import system

# These libraries are slow to import, and a process that has imported them can still be forked.
FORK_SAFE = frozenset(
    {"asyncio", "joblib", "localray", "numpy", "pandas", "pyarrow", "scipy", "sklearn"}
    | {"sympy", "torch"}
    | {"pytest", "_pytest"}  # Tasks that are defined in test files import these.
)


class ImportWatch:
    """Notices which modules of the fork-safe libraries this process imports."""

    def __init__(self) -> None:
        self._seen = set(sys.modules)
        self.count = len(sys.modules)  # Cheap to compare, to see whether `news` is worth calling.

    def news(self) -> list[str]:
        names = list(sys.modules)
        self.count = len(names)
        fresh = [name for name in names if name not in self._seen]
        self._seen.update(fresh)
        return list(filter(_can_be_preloaded, fresh))


def _can_be_preloaded(name: str) -> bool:
    """Private modules count too: the first step of a torch optimizer imports `torch._dynamo`."""
    if name.partition(".")[0] not in FORK_SAFE or name.endswith(".__main__"):
        return False
    # A module without a spec was made at run time, so no other process could import it.
    return getattr(sys.modules.get(name), "__spec__", None) is not None


class _ProgressFinder:
    """Finds nothing, but reports each module that the import system begins to look for."""

    def __init__(self, report: Callable[[str], object]) -> None:
        self._report = report
        self._seen: set[str] = set()  # A loop that retries one import is making no progress.

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in self._seen:
            self._seen.add(name)
            self._report(name)


def preload(modules: Sequence[str], on_progress: Callable[[str], object]) -> int:
    """Import the modules in order, until one of them leaves this process unsafe to fork.

    Returns how many came before that one, or the number of modules if none did.
    """
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    sys.meta_path.insert(0, finder := _ProgressFinder(on_progress))
    gc.disable()  # Imports leave little garbage, and looking for it slows torch's by a quarter.
    try:
        for index, name in enumerate(modules):
            if name not in sys.modules:
                with suppress(Exception):  # A worker that needs the module meets the error itself.
                    importlib.import_module(name)
                if not _is_safe_to_fork():
                    return index
        return len(modules)
    finally:
        gc.freeze()  # Otherwise the next collection would visit all that was imported.
        gc.enable()
        sys.meta_path.remove(finder)


def _is_safe_to_fork() -> bool:
    if system.is_safe_to_fork():
        return True
    # OpenBLAS stops its threads for a fork and restarts them on use, so they should not count.
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    return system.is_safe_to_fork()


def reseed() -> None:
    """Reseed the global generators, or every worker of a template would draw the same numbers."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if sympy_random := sys.modules.get("sympy.core.random"):
        sympy_random.seed()
