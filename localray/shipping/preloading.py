"""The libraries that a template may import for its workers, and what that takes."""

import importlib
import os
import sys
from collections.abc import Iterable

from localray.core import system

# Slow to import, and safe to fork once imported.
FORK_SAFE = frozenset(
    {"asyncio", "joblib", "localray", "numpy", "pandas", "pyarrow", "scipy", "sklearn", "torch"}
    | {"pytest", "_pytest"}  # For tasks that are defined in test files.
)


class ImportWatch:
    """Notices which of those libraries' modules this process imports."""

    def __init__(self) -> None:
        self._seen = set(sys.modules)
        self.count = len(sys.modules)  # Cheap to compare, to see whether `news` is worth calling.

    def news(self) -> list[str]:
        names = list(sys.modules)
        self.count = len(names)
        fresh = [name for name in names if name not in self._seen]
        self._seen.update(fresh)
        return [name for name in fresh if name.partition(".")[0] in FORK_SAFE and "._" not in name]


def preload(modules: Iterable[str]) -> bool:
    """Import these. Returns whether this process is still safe to fork."""
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception:
            continue  # A worker that needs it meets the error itself.
    if not (child := os.fork()):  # OpenBLAS stops its threads for a fork, and restarts them on use.
        os._exit(0)
    os.waitpid(child, 0)
    return system.is_safe_to_fork()


def reseed() -> None:
    """Otherwise every worker of a template would draw the same numbers."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
