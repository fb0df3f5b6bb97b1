"""Makes `ray` a second name for localray in this process.

Every module is executed once, under its own name, and then entered in `sys.modules` under Ray's.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from localray.compat import environment
from localray.compat.loading import second_name
from localray.compat.paths import PRIVATE_PATHS
from localray.core import real_ray
from localray.core.lazy import no_attribute

RAY_VERSION = "2.61.0"  # Also in site/, for importlib.metadata.


def stand_in() -> None:
    """What the `ray` of an installed alias does.

    Child processes find that `ray` by themselves, so no variable is set, and a child from another
    environment keeps its own. Workers get this process's path, and so the alias, on any host.
    """
    activate(exports=False)
    sys.modules["ray"] = sys.modules["localray"]
    if real_ray.ALIAS_DIRECTORY not in sys.path:
        sys.path.append(real_ray.ALIAS_DIRECTORY)


def activate(exports: bool = True) -> None:
    package = sys.modules["localray"]
    if isinstance(package, _Package):
        return
    for name, module in list(sys.modules.items()):
        if _is_ours(name) and module is not None:
            _adopt(module)
    # Whoever reads it here is almost surely a library that compares it with Ray's numbers.
    vars(package)["__version__"] = RAY_VERSION
    sys.meta_path.insert(0, _Finder())
    sys.modules["ray"] = package
    # A worker may have the job's path but not its variables.
    if exports and not environment.is_exported():
        environment.export()


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in ("localray", "ray")


def _ray_name(name: str) -> str:
    supplied = (path for path, supplier in PRIVATE_PATHS.items() if supplier == name)
    return next(supplied, name.removeprefix("local"))


def _has_private_children(name: str) -> bool:
    return any(path.startswith(f"{name}.") for path in PRIVATE_PATHS)


class _Package(ModuleType):
    """What each of localray's packages becomes under the alias."""

    def __getattr__(self, name: str) -> ModuleType:
        path = f"{_ray_name(self.__name__)}.{name}"
        if path in PRIVATE_PATHS or _has_private_children(path):
            return importlib.import_module(path)
        raise no_attribute(self.__name__, name)

    def __setattr__(self, name: str, value: object) -> None:
        # This is how the import system tells a package that a submodule has loaded.
        if isinstance(value, ModuleType) and _is_ours(value.__name__):
            _adopt(value)
            # A public function outranks the module of the same name that defines it.
            namesake = vars(value).get(name)
            if callable(namesake) and name in vars(self).get("__all__", ()):
                value = namesake
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _load_package, (self.__name__,)


def _load_package(name: str) -> ModuleType:
    """A task's global `ray` reaches a worker that may never have imported that name."""
    real_ray.watch()
    if not real_ray.is_imported() and not real_ray.is_engine():
        activate()  # The job may have started before its driver imported an installed alias.
    return importlib.import_module(name)


def _adopt(module: ModuleType) -> None:
    if type(module) is not ModuleType:
        return
    if _has_private_children(_ray_name(module.__name__)):
        vars(module).setdefault("__path__", [])  # Only a package can have submodules.
    if "__path__" in vars(module):
        module.__class__ = _Package


class _Finder:
    """Comes first, or the import system would find localray's files and execute them again."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "ray":
            origin = os.path.join(real_ray.ALIAS_DIRECTORY, "ray.py")
            return second_name(name, "localray", origin)
        if not name.startswith("ray."):
            return None
        source = PRIVATE_PATHS.get(name) or _counterpart(name)
        if source:
            return second_name(name, source)
        return ModuleSpec(name, None, is_package=True) if _has_private_children(name) else None


def _counterpart(name: str) -> str | None:
    own = f"local{name}"
    parent = sys.modules.get(own.rpartition(".")[0])
    exists = own in sys.modules or PathFinder.find_spec(own, getattr(parent, "__path__", []))
    return own if exists else None
