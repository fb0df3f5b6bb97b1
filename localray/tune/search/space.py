"""Search spaces: nested dicts, lists and tuples, some of whose leaves are domains or grids.

Nothing here changes its argument. Any other object is a constant, and passes through as it is.
"""

from __future__ import annotations

import copy
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from localray.training.nested import flatten as flatten
from localray.tune.search.sample import Categorical, Domain, Function, grid_search
from localray.tune.search.samplers import seed_from

Path = tuple[Any, ...]
Config = dict[str, Any]

_DEEPEST = 100


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def is_grid(node: Any) -> bool:
    if isinstance(node, dict):
        return len(node) == 1 and "grid_search" in node
    return isinstance(node, Categorical) and node.is_grid()


def variables(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The outermost domains and grids."""
    if isinstance(node, Domain) or is_grid(node):
        yield path, node
    elif isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(child, _MAY_VARY):
                yield from variables(child, (*path, key))


_MAY_VARY = (Domain, dict, list, tuple)


def get(node: Any, path: Path) -> Any:
    for key in path:
        node = node[key]
    return node


def replace(node: Any, path: Path, value: Any) -> Any:
    """A copy with `value` at `path`, which shares whatever is off that path."""
    if not path:
        return value
    key, rest = path[0], path[1:]
    changed = list(node) if isinstance(node, tuple) else copy.copy(node)
    changed[key] = replace(node[key], rest, value) if rest else value
    if isinstance(node, tuple):
        return getattr(node, "_make", tuple)(changed)
    return changed


def nested(name: Any, value: Any) -> Any:
    """`{"a": {"b": value}}` for the name "a/b"."""
    for key in reversed(name.split("/") if isinstance(name, str) else [name]):
        value = {key: value}
    return value


def unflatten(flat: Mapping[Any, Any]) -> Config:
    config: Config = {}
    for name, value in flat.items():
        config = merge(config, nested(name, value))
    return config


def merge(base: Any, preset: Any) -> Any:
    """`base` with the values of `preset`, dict by dict. The dicts are new ones."""
    if not isinstance(base, dict) or not isinstance(preset, dict) or is_grid(base):
        return preset
    merged = copy.copy(base)
    for key, value in base.items():
        if type(value) is dict and key not in preset and not is_grid(value):
            merged[key] = merge(value, {})
    for key, value in preset.items():
        merged[key] = merge(base.get(key), value)
    return merged


def check(space: Any) -> None:
    """Refuse what would otherwise fail only when some later trial is drawn."""
    if not isinstance(space, dict) or is_grid(space):
        raise TypeError(f"param_space must be a dict of parameters, but got {space!r}.")
    check_depth(space)
    _check(space, (), may_have_grids=True)


def check_depth(space: Any) -> None:
    """Everything else walks a space by recursion."""
    level = [space]
    for _ in range(_DEEPEST + 1):
        below = (child for node in level for child in _children(node))
        if not (level := list({id(c): c for c in below if isinstance(c, _MAY_VARY)}.values())):
            return
    raise ValueError(
        f"param_space contains itself, or is nested more than {_DEEPEST} levels deep. Give such "
        "data to the trainable with with_parameters()."
    )


def _children(node: Any) -> Iterable[Any]:
    if isinstance(node, Categorical):
        return node.categories
    if isinstance(node, dict):
        return node.values()
    return node if isinstance(node, list | tuple) else ()


def _check(node: Any, prefix: Path, may_have_grids: bool) -> None:
    for path, variable in variables(node, prefix):
        if is_grid(variable):
            if not may_have_grids:
                raise ValueError(_grid_in_sample(path))
            try:
                values = _grid_values(variable)
            except (TypeError, ValueError) as error:
                raise type(error)(f"Parameter {name_of(path)!r}: {error}") from None
            for value in values:
                _check(value, path, may_have_grids=True)
        elif isinstance(variable, Categorical):
            for category in variable.categories:
                _check(category, path, may_have_grids=False)


def _grid_in_sample(path: Path) -> str:
    return (
        f"Parameter {name_of(path)!r} has a grid_search() inside a sampled value, so the number "
        "of trials is undefined. Use choice() inside, or grid_search() outside."
    )


def _grid_values(grid: Any) -> list[Any]:
    return grid_search(grid["grid_search"])["grid_search"]


def grids(node: Any) -> list[tuple[Path, list[Any]]]:
    """The outermost grids with their values, in the order of their names."""
    found = [(path, _grid_values(grid)) for path, grid in variables(node) if is_grid(grid)]
    return sorted(found, key=lambda entry: [(isinstance(k, str), _order(k)) for k in entry[0]])


def _order(key: Any) -> tuple[int, str]:
    return (key, "") if isinstance(key, int) else (0, str(key))


def grid_size(node: Any) -> int:
    return math.prod(sum(map(grid_size, values)) for _, values in grids(node))


def grid_points(node: Any) -> Iterator[Any]:
    """`node` at each combination of its grids. The first name in the alphabet varies fastest."""
    outermost = grids(node)[::-1]
    axes = [[point for value in values for point in grid_points(value)] for _, values in outermost]
    for combination in itertools.product(*axes):
        point = node
        for (path, _), value in zip(outermost, combination, strict=True):
            point = replace(point, path, value)
        yield point


def resolve(config: Config, seed: str | None = None) -> Config:
    """Draw every domain. With `seed`, a parameter's value depends on it and its name alone."""
    return _Resolution(config, seed).finish(())  # type: ignore[no-any-return]


class _Resolution:
    """Draws domains on demand, so that `sample_from` may read any others, in any order."""

    def __init__(self, config: Config, seed: str | None) -> None:
        self.config = config
        self._seed = seed_from(None) if seed is None else seed
        self._drawing: list[Path] = []

    def node(self, path: Path) -> Any:
        """What is at `path`, drawn if it is a domain. Its children may still be undrawn."""
        node = get(self.config, path)
        if is_grid(node):
            raise ValueError(_grid_in_sample(path))
        if not isinstance(node, Domain):
            return node
        if path in self._drawing:
            cycle = " -> ".join(map(name_of, [*self._drawing[self._drawing.index(path) :], path]))
            raise ValueError(f"These sample_from() parameters depend on each other: {cycle}.")
        self._drawing.append(path)
        rng = random.Random(f"{self._seed}/{name_of(path)}")
        while isinstance(node, Domain):
            if isinstance(node, Function):
                node = _plain(node.sample(_View(self, ())))
            else:
                node = node._draw(rng)
        self._drawing.pop()
        self.config = replace(self.config, path, node)
        return self.node(path)

    def finish(self, path: Path) -> Any:
        """What is at `path`, with everything below it drawn."""
        for below, _ in list(variables(self.node(path), path)):
            self.finish(below)
        return get(self.config, path)


class _View(Mapping[Any, Any]):
    """What `sample_from` passes: `spec["a"]`, `spec.a` and `spec.config.a` all read `a`."""

    def __init__(self, resolution: _Resolution, path: Path) -> None:
        self._resolution = resolution
        self._path = path

    def __getitem__(self, key: Any) -> Any:
        resolution, path = self._resolution, (*self._path, key)
        if path == ("config",) and key not in resolution.config:
            return self
        if isinstance(resolution.node(path), dict):
            return _View(resolution, path)
        return resolution.finish(path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The config has no {name_of((*self._path, name))!r}.") from None

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._resolution.node(self._path)))

    def __len__(self) -> int:
        return len(self._resolution.node(self._path))


def _plain(value: Any) -> Any:
    """Views that a function returned become the dicts that they stand for."""
    if isinstance(value, _View):
        return value._resolution.finish(value._path)
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value


def varied(config: Config, paths: list[Path]) -> dict[str, Any]:
    """The values at those of `paths` that `config` has, by name."""
    values = {}
    for path in paths:
        try:
            values[name_of(path)] = get(config, path)
        except (LookupError, TypeError):  # A preset replaced the container.
            continue
    return flatten(values)
