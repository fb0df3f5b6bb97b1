"""Makes `localray` a second name for the installed Ray: the alias, the other way round.

The modules are Ray's very own, so a task that refers to one is pickled as if it had said
`import ray`. Ray is left as it is, except that a few names which it lacks gain a meaning.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from localray.compat import environment, installation
from localray.compat.loading import second_name
from localray.core import additions, lazy, real_ray

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

# These, and what is below them, are still read from localray's files.
_OWN = (
    "localray.__main__",
    "localray.cli",
    "localray.compat",
    "localray.core",
    "localray.testing",
    "localray.util.engine",
    "localray.util.pools",
    "localray.util.progress_line",
    *additions.PORTABLE.values(),
)
_SUBSTITUTES = {
    "localray.cli.main": "localray.cli.on_ray",
    "localray.testing.conditions": "localray.testing.on_ray.absent",
    "localray.testing.faults": "localray.testing.on_ray.absent",
    "localray.testing.runtimes": "localray.testing.on_ray.runtimes",
    "localray.testing.sandbox": "localray.testing.on_ray.sandbox",
    "localray.util.engine": "ray",
}


def activate() -> None:
    """Called at the end of `import localray`, which then gives what is in `sys.modules`."""
    ray = _import_ray()
    os.environ[real_ray.ENGINE] = "ray"  # For the children of a worker that lacked it.
    sys.meta_path.insert(0, _Finder())
    del sys.modules["localray"]  # It goes last, since pickle searches the modules in order.
    sys.modules["localray"] = ray
    for name in ("localray", "localray.util"):
        _extend(name, importlib.import_module(name))


def _import_ray() -> ModuleType:
    environment.withdraw()
    if os.path.dirname(getattr(sys.modules.get("ray"), "__file__", "")) == real_ray.ALIAS_DIRECTORY:
        del sys.modules["ray"]  # The alias's stand-in, which is importing us.
    if installation.is_installed():
        raise ImportError(
            f"{real_ray.ENGINE}=ray hands this program over to Ray, but the `ray` of "
            f"{sys.executable} is localray's alias. With the variable unset, run `localray alias "
            "remove`, and then install the extra localray[ray]."
        )
    if importlib.util.find_spec("ray") is None:
        raise ImportError(
            f"{real_ray.ENGINE}=ray hands this program over to Ray, which {sys.executable} does "
            "not have. Install the extra localray[ray], or unset the variable."
        )
    return importlib.import_module("ray")


def _extend(package: str, module: ModuleType) -> None:
    """Let one of Ray's packages answer for the names that localray's has besides."""
    rays_own = vars(module).get("__getattr__")

    def find(name: str) -> object:
        path = f"{package}.{name}"
        addition = path.removeprefix("localray.")
        if addition in additions.PORTABLE:
            return getattr(importlib.import_module(additions.PORTABLE[addition]), name)
        if addition in additions.LOCAL_ONLY:
            return partial(additions.refuse, addition)
        if not name.startswith("_") and _own_file(path):  # localray loads these on first use.
            if _is_own(path) or _exists(_ray_name(path)):
                return importlib.import_module(path)
            raise AttributeError(_not_in_ray(path))
        if rays_own:
            return rays_own(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find


class _Finder:
    """Comes first, or the import system would find Ray's files and execute them again."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("localray."):
            return None
        if name in _SUBSTITUTES:
            return second_name(name, _SUBSTITUTES[name])
        if _is_own(name):
            return _own_file(name)
        if _exists(_ray_name(name)):
            return second_name(name, _ray_name(name), then=_spare_namesakes)
        if _own_file(name) and not lazy.is_only_asking():
            raise ModuleNotFoundError(_not_in_ray(name))
        return None


def _spare_namesakes() -> None:
    """An import binds the module in its package, unless its name is known by then.

    That would replace a function such as `ray.util.placement_group` by the module of that name.
    """
    for name, module in list(sys.modules.items()):
        parent, _, child = name.rpartition(".")
        if name.startswith("ray.") and callable(vars(sys.modules.get(parent, module)).get(child)):
            sys.modules.setdefault(f"local{name}", module)


def _ray_name(name: str) -> str:
    return name.removeprefix("local")


def _exists(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def _is_own(name: str) -> bool:
    return any(f"{name}.".startswith(f"{own}.") for own in _OWN)


def _own_file(name: str) -> ModuleSpec | None:
    return PathFinder.find_spec(name, [os.path.join(_PACKAGE, *name.split(".")[1:-1])])


def _not_in_ray(name: str) -> str:
    return f"Ray lacks {name}, which is localray's own. The engine is Ray, by {real_ray.ENGINE}."
