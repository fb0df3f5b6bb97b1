"""Expands a search space by hand, with no experiment around it."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator, Mapping
from typing import Any

from localray.tune.search import space
from localray.tune.search.sample import Categorical, Domain, Function, grid_search
from localray.tune.search.samplers import seed_from
from localray.tune.search.space import Config, Path

__all__ = ["assign_value", "format_vars", "generate_variants", "grid_search", "parse_spec_vars"]


def generate_variants(
    unresolved_spec: Config, constant_grid_search: bool = False, random_state: Any = None
) -> Iterator[tuple[dict[Path, Any], Config]]:
    """For each combination of the grids, yield the chosen values by path, and the whole spec.

    With `constant_grid_search`, all combinations share their random values. A value such as
    `{"eval": "spec.a + 1"}` is a `sample_from` of that code, which may also use `random` and `np`.
    """
    space.check(unresolved_spec)
    spec, seed = _with_functions(unresolved_spec), seed_from(random_state)
    paths = [path for path, _ in space.variables(spec)]
    for position, point in enumerate(space.grid_points(spec)):
        draw = 0 if constant_grid_search else position
        variant = space.resolve(space.merge(point, {}), seed=f"{seed}/{draw}")
        chosen = [*paths, *(path for path, _ in space.variables(point))]
        yield {path: space.get(variant, path) for path in chosen}, variant


def parse_spec_vars(
    spec: Config,
) -> tuple[list[tuple[Path, Any]], list[tuple[Path, Domain]], list[tuple[Path, Categorical]]]:
    """The constants, the domains and the grids of a spec, each as a list of (path, value)."""
    space.check_depth(spec)
    spec = _with_functions(spec)
    leaves = [(path, leaf) for path, leaf in _leaves(spec, ()) if not space.is_grid(leaf)]
    return (
        [(path, leaf) for path, leaf in leaves if not isinstance(leaf, Domain)],
        [(path, leaf) for path, leaf in leaves if isinstance(leaf, Domain)],
        [(path, Categorical(values).grid()) for path, values in space.grids(spec)],
    )


def assign_value(spec: Config, path: Path, value: Any) -> None:
    """Set the value at `path` in place. A tuple on the way is replaced by a new one."""
    depth = len(path) - 1
    while depth and isinstance(space.get(spec, path[:depth]), tuple):
        depth -= 1
    holder, key, rest = space.get(spec, path[:depth]), path[depth], path[depth + 1 :]
    holder[key] = space.replace(holder[key], rest, value) if rest else value


def format_vars(resolved_vars: Mapping[Path, Any]) -> str:
    """The values as `name=value,...`, by the last key of each path, and fit for a file's name."""
    ordered = sorted(resolved_vars.items(), key=lambda item: space.name_of(item[0]))
    return ",".join(f"{_cleaned(path[-1])}={_cleaned(value)}" for path, value in ordered)


def _cleaned(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return re.sub(r"[^A-Za-z0-9_-]+", "_", str(value)).strip("_")


def _is_expression(node: Any) -> bool:
    return isinstance(node, dict) and len(node) == 1 and "eval" in node


def _leaves(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if space.is_grid(node) or _is_expression(node) or not isinstance(node, dict | list | tuple):
        yield path, node
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _leaves(child, (*path, key))


def _with_functions(spec: Config) -> Config:
    for path, leaf in list(_leaves(spec, ())):
        if path and _is_expression(leaf):
            spec = space.replace(spec, path, _evaluating(leaf["eval"]))
    return spec


def _evaluating(expression: str) -> Function:
    import numpy

    return Function(lambda spec: eval(expression, {"random": random, "np": numpy, "spec": spec}))
