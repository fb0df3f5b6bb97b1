"""A search space as libraries of optimization want it: named numbers and choices.

A parameter is named by its path, such as "net/depth". One within the second category of the choice
"model" is "model/[1]/depth". The value of a choice is the index of its category.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from localray.tune.search import space
from localray.tune.search.sample import Categorical, Domain, Float, Function, Integer
from localray.tune.search.space import Config, Path

Params = dict[str, Any]


def below(path: Path, index: int) -> Path:
    """The path of a choice's category."""
    return (*path, f"[{index}]")


def dimensions(node: Any, prefix: Path = ()) -> Iterator[tuple[str, Any]]:
    """Every domain that a library has to choose from, those within choices too."""
    for path, domain in space.variables(node, prefix):
        if not isinstance(domain, Function):
            yield space.name_of(path), domain
        if isinstance(domain, Categorical):
            for index, category in enumerate(domain.categories):
                yield from dimensions(category, below(path, index))


def check(given: Config, library: str, can_search: Callable[[Domain], bool], remedy: str) -> None:
    space.check(given)
    for name, domain in dimensions(given):
        if space.is_grid(domain):
            raise ValueError(
                f"{library} cannot search the grid_search() of {name!r}. Use choice() there, or "
                "the default search algorithm."
            )
        if not can_search(domain):
            raise ValueError(f"{library} cannot search {name!r}, which is {domain!r}. {remedy}")


def is_range(domain: Domain) -> bool:
    """Whether it is a range of numbers, whose distribution a library can be told."""
    return isinstance(domain, Float | Integer) and domain._is_described


def is_bounded_or_choice(domain: Domain) -> bool:
    is_normal = isinstance(domain, Float) and domain.gaussian is not None
    return isinstance(domain, Categorical) or (is_range(domain) and not is_normal)


def has_one_value(domain: Domain) -> bool:
    """Libraries refuse a range without width."""
    if isinstance(domain, Integer):
        return domain.first == domain.last
    return isinstance(domain, Float) and domain.lower == domain.upper


def varying(node: Config) -> Config:
    """The part of a space that has something to choose."""
    return {
        key: varying(value) if type(value) is dict and not space.is_grid(value) else value
        for key, value in node.items()
        if next(dimensions(value), None)
    }


def build(node: Any, choose: Callable[[str, Any], Any], prefix: Path = ()) -> Any:
    """The config in which each domain has the value `choose(name, domain)`, put on its step."""
    for inner, domain in list(space.variables(node)):
        if isinstance(domain, Function):
            continue
        path = (*prefix, *inner)
        value = choose(space.name_of(path), domain)
        if isinstance(domain, Categorical):
            value = build(domain.categories[value], choose, below(path, value))
        elif isinstance(domain, Float | Integer):
            value = domain._snap(value)
        node = space.replace(node, inner, value)
    return node


def params_of(config: Any, node: Any, prefix: Path = ()) -> Params:
    """The inverse of `build`. What `config` lacks is left out."""
    params = {}
    for inner, domain in space.variables(node):
        path = (*prefix, *inner)
        name = space.name_of(path)
        try:
            value = space.get(config, inner)
        except (LookupError, TypeError):
            if not isinstance(config, dict) or name not in config:
                continue
            value = config[name]
        if isinstance(domain, Categorical):
            index = next((i for i, c in enumerate(domain.categories) if _fits(value, c)), None)
            if index is None:
                raise ValueError(f"{value!r} is not among the choices of {name!r}.")
            params[name] = index
            params |= params_of(value, domain.categories[index], below(path, index))
        elif not isinstance(domain, Function):
            params[name] = value
    return params


def _fits(value: Any, category: Any) -> bool:
    if isinstance(category, Categorical):
        return any(_fits(value, inner) for inner in category.categories)
    if isinstance(category, Float | Integer):
        return isinstance(value, int | float) and category.lower <= value <= category.upper
    if isinstance(category, dict) and isinstance(value, dict):
        return value.keys() == category.keys() and all(_fits(value[k], category[k]) for k in value)
    if isinstance(category, list | tuple) and isinstance(value, list | tuple):
        return len(value) == len(category) and all(map(_fits, value, category))
    return value is category or isinstance(category, Function) or (value == category) is True
