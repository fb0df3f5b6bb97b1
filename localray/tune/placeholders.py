"""Short names for the user's objects in a search space.

A stored trial has the name in place of the object. So an object is stored once, however many
trials have it, and a restored experiment can be given a new one, as it must be for an ObjectRef.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Number
from typing import Any

from localray.tune.search.sample import Categorical, Domain, Function

_PREFIX = "$object:"


class Placeholders:
    def __init__(self, objects: dict[str, Any] | None = None) -> None:
        self.objects = objects or {}  # By their path in the search space.
        self._paths = {id(value): path for path, value in self.objects.items()}

    def collect(self, space: Any, *, functions: bool = False) -> Any:
        """Name the objects in a space, and return it with the names in their place."""

        def name(leaf: Any, path: str) -> Any:
            if isinstance(leaf, str | Number | None):
                return leaf
            if isinstance(leaf, Domain) and not (functions and isinstance(leaf, Function)):
                return leaf
            self.objects[path] = leaf
            self._paths.setdefault(id(leaf), path)
            return _PREFIX + path

        return _map_leaves(space, name, "")

    def hide(self, value: Any) -> Any:
        """Put names in place of the objects that have one."""

        def name(leaf: Any, _: str) -> Any:
            return _PREFIX + self._paths[id(leaf)] if id(leaf) in self._paths else leaf

        return _map_leaves(value, name, "") if self.objects else value

    def reveal(self, value: Any) -> Any:
        def find(leaf: Any, _: str) -> Any:
            if isinstance(leaf, str) and leaf.startswith(_PREFIX):
                return self.objects.get(leaf.removeprefix(_PREFIX), leaf)
            return leaf

        return _map_leaves(value, find, "") if self.objects else value


def _map_leaves(value: Any, change: Callable[[Any, str], Any], path: str) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _map_leaves(item, change, f"{path}/{key}") for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(_map_leaves(item, change, f"{path}/{i}") for i, item in enumerate(value))
    if kind is Categorical:
        if value.is_grid():  # It is stored as the grid_search() that it stands for.
            return _map_leaves({"grid_search": value.categories}, change, path)
        return value._with_categories(_map_leaves(list(value.categories), change, path))
    return change(value, path)
