"""Lets a package import its public names on first use, and explains those that it lacks."""

from __future__ import annotations

import importlib
import sys

# The remedy for whatever is outside localray.
HAND_OFF = (
    "To run this program on Ray itself, install the extra localray[ray] and set "
    "LOCALRAY_ENGINE=ray."
)


def lazy_attribute(package: str, name: str, sources: dict[str, str], modules: str) -> object:
    """`sources` maps each module to the names that it supplies. `modules` are submodules."""
    if name in modules.split():
        return importlib.import_module(f"{package}.{name}")
    for module, names in sources.items():
        if name in names.split():
            value = getattr(importlib.import_module(module), name)
            setattr(sys.modules[package], name, value)
            return value
    raise no_attribute(package, name)


def no_attribute(package: str, name: str) -> AttributeError:
    return AttributeError(
        f"module {package!r} has no attribute {name!r}. If Ray has it, then it is outside "
        f"localray. {HAND_OFF}"
    )


def is_only_asking() -> bool:
    """For a finder: a library that asks through importlib.util.find_spec expects no error."""
    return sys._getframe(3).f_code.co_name == "find_spec"


class Refuser:
    """An import finder that comes last, to explain a module that nothing has found."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Under the alias `from ray import serve` looks for `localray.serve`, so both end up here.
        is_aliased = sys.modules.get("ray") is sys.modules.get("localray")
        if name.startswith(("localray.", "ray.") if is_aliased else "localray."):
            if is_only_asking():
                return
            # Given a `name`, a `from` import would swap this message for a generic one.
            raise ModuleNotFoundError(
                f"{name.removeprefix('local')} is outside localray. {HAND_OFF}"
            )
