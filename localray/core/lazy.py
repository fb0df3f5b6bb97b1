"""Finds Ray's names and modules on first use, and explains those that localray lacks.

Ray defines many public names in modules that localray has no file for, such as
`ray.tune.tune_config`. `homes.py` lists them, and they are made up when they are imported.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Sequence

# The remedy for whatever is outside localray.
HAND_OFF = (
    "To run this program on Ray itself, install the extra localray[ray] and set "
    "LOCALRAY_ENGINE=ray."
)

# The modules of the top level that are Ray's, with all that is below them.
_PUBLIC = frozenset(
    {"actor", "cloudpickle", "cluster_utils", "dag", "exceptions", "experimental", "job_config"}
    | {"job_submission", "remote_function", "runtime_context", "runtime_env", "types", "util"}
    | {"air", "autoscaler", "data", "serve", "train", "tune"}
)

# Libraries still use this old name of `ray._private.worker`, which localray has another use for.
_WORKER, _RAYS_WORKER = "localray.worker", "localray.compat.private_worker"
_PRIVATE_PATHS = "localray.compat.paths"

_names_below: dict[str, list[str]] = {}  # Those of the table, in each module and its submodules.


def lazy_attribute(package: str, name: str, sources: dict[str, str], modules: str = "") -> object:
    """`sources` maps each module to the names that it supplies. `modules` are submodules."""
    if name in modules.split():
        return importlib.import_module(f"{package}.{name}")
    for module, names in sources.items():
        if name in names.split():
            value = getattr(importlib.import_module(module), name)
            setattr(sys.modules[package], name, value)
            return value
    return _find_attribute(package, name)


def no_attribute(package: str, name: str) -> AttributeError:
    return AttributeError(
        f"module {package!r} has no attribute {name!r}. If Ray has it, then it is outside "
        f"localray. {HAND_OFF}"
    )


def is_only_asking() -> bool:
    """For a finder: a library that asks through importlib.util.find_spec expects no error."""
    return sys._getframe(3).f_code.co_name == "find_spec"


def _is_public(name: str) -> bool:
    package, _, path = name.partition(".")
    return package == "localray" and (path.partition(".")[0] in _PUBLIC or name == _WORKER)


def _find_attribute(module: str, name: str) -> object:
    """What a module lacks may be its submodule, or a name whose home it is in Ray."""
    if name.startswith("__") or not (module == "localray" or _is_public(module)):
        raise no_attribute(module, name)
    if _is_public(child := f"{module}.{name}") and _exists(child) and not _is_replaced(child):
        try:
            return importlib.import_module(child)
        except ImportError as error:  # It needs an optional library, and `hasattr` must not fail.
            raise AttributeError(f"{child} cannot be imported. {error}") from error
    if module == _WORKER and name in ("get_dashboard_url", "global_worker"):
        return getattr(importlib.import_module(_RAYS_WORKER), name)
    if name in _names_at(module) and (value := _from_above(module, name)) is not None:
        return value
    raise no_attribute(module, name)


def _names_at(module: str) -> list[str]:
    from localray.core.homes import HOMES

    return HOMES.get(module.removeprefix("localray."), "").split()


def _from_above(module: str, name: str) -> object:
    """The value that the nearest enclosing package exports under this name, or None."""
    while module := module.rpartition(".")[0]:
        if (value := getattr(sys.modules.get(module), name, None)) is not None:
            return value
    return None


def _exists(module: str) -> bool:
    path = vars(sys.modules[module.rpartition(".")[0]]).get("__path__", [])
    return bool(PathFinder.find_spec(module, path)) or _is_made_up(module)


def _is_replaced(module: str) -> bool:
    """Whether the alias has another module under this one's name, and will supply that."""
    return _is_aliased() and (
        module.removeprefix("local") in importlib.import_module(_PRIVATE_PATHS).PRIVATE_PATHS
    )


def _is_made_up(module: str) -> bool:
    """Only a module that would hold something is, so that a probe for any other fails."""
    if not _names_below:
        from localray.core.homes import HOMES

        below: dict[str, list[str]] = {}
        for path, names in HOMES.items():
            while path:
                below.setdefault(f"localray.{path}", []).extend(names.split())
                path = path.rpartition(".")[0]
        _names_below.update(below)  # In one step, since other threads may be importing.
    return any(_from_above(module, name) is not None for name in _names_below.get(module, ()))


def _new_module(name: str) -> ModuleType:
    """Each is a package, or Python would refuse its submodules before any finder could speak."""
    module = ModuleType(name)
    vars(module).update(__path__=[], __getattr__=lambda wanted: _find_attribute(name, wanted))
    return module


class _FileLoader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = _new_module(spec.name)
        module.__path__ = spec.submodule_search_locations or []
        return module


class _MadeUpLoader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _new_module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name.startswith("ray."):  # The import gives what it finds in sys.modules afterwards.
            sys.modules[name] = importlib.import_module(f"local{name}")
        else:
            vars(module)["__all__"] = [each for each in _names_at(name) if hasattr(module, each)]


class Finder:
    """An import finder for the public modules. It comes before pytest's, which would take them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        own = f"local{name}" if name.startswith("ray.") and _is_aliased() else name
        # Under the hand-off, `localray` is Ray.
        if not _is_public(own) or sys.modules["localray"].__name__ != "localray":
            return None
        if spec := PathFinder.find_spec(name, path):
            if type(spec.loader) is SourceFileLoader:
                spec.loader = _FileLoader(name, spec.loader.path)
            return spec
        return ModuleSpec(name, _MadeUpLoader()) if _is_made_up(own) else None  # type: ignore[arg-type]


class Refuser:
    """An import finder that comes last, to explain a module that nothing has found."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Under the alias `from ray import rllib` looks for `localray.rllib`, so both end up here.
        if name.startswith(("localray.", "ray.") if _is_aliased() else "localray."):
            if is_only_asking():
                return
            raise ModuleNotFoundError(
                f"{name.removeprefix('local')} is outside localray. {HAND_OFF}",
                # Given a `name`, a `from` import would swap this message for a generic one.
                name=None if _is_for_from_import() else name,
            )


def _is_aliased() -> bool:
    return sys.modules.get("ray") is sys.modules.get("localray")


def _is_for_from_import() -> bool:
    """For a finder: whether it is asked for the `b` of `from a import b`."""
    frame = sys._getframe(2)
    while frame.f_back and "importlib._bootstrap" in frame.f_code.co_filename:
        if frame.f_code.co_name == "_handle_fromlist":
            return True
        frame = frame.f_back
    return False
