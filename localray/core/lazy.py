"""Lets a package import its public names on first use, so that importing it costs nothing."""

from __future__ import annotations

import importlib
import sys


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
        "localray: run this program on Ray itself."
    )
