"""Gives a module a second name, without executing it twice."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def second_name(
    name: str, source: str, origin: str | None = None, then: Callable[[], object] | None = None
) -> ModuleSpec:
    """What a finder returns so that importing `name` gives `source`, and calls `then`."""
    return ModuleSpec(name, _Loader(source, then), origin=origin)  # type: ignore[arg-type]


class _Loader:
    """Hands over an existing module. importlib.abc has the base class, but is slow to import."""

    def __init__(self, source: str, then: Callable[[], object] | None) -> None:
        self._source = source
        self._then = then

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = importlib.import_module(self._source)
        self._own_spec = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._own_spec  # The import system has overwritten it.
        if self._then:
            self._then()
