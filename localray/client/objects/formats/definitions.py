"""Pickles by value what `functools` and `typing` make of a script's definitions.

Left to itself, pickle sends some of these by a name that no worker can import, and fails on the
locks and weak references in the others. A cache arrives empty.

Stored pickles name the functions that rebuild them, so those cannot move or take other arguments.
"""

import functools
import sys
import typing
from collections.abc import Callable
from typing import Any

import cloudpickle

_Cache = type(functools.cache(abs))
_ALIASES = tuple(getattr(typing, name) for name in ["TypeAliasType"] if hasattr(typing, name))
_VARIABLES = tuple(getattr(typing, n) for n in ("ParamSpec", "TypeVarTuple") if hasattr(typing, n))
_DESCRIPTORS = (functools.cached_property, functools.singledispatchmethod)

KINDS: tuple[type, ...] = (_Cache, typing.NewType, *_DESCRIPTORS, *_VARIABLES, *_ALIASES)
# Every function that `singledispatch` makes has this code.
DISPATCHING = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]

# What belongs to one process's copy. The last two are made anew from the wrapped function.
_NOT_STATE = ("lock", "_method_cache", "cache_parameters", "__annotate__")


def reduce(obj: Any) -> Any:
    """For an instance of `KINDS` or a function of `singledispatch`."""
    if isinstance(obj, _DESCRIPTORS):
        return new_descriptor, (type(obj), obj.func), _state(obj)
    if has_name(obj) and not _travels_by_value(obj.__module__):
        return NotImplemented
    if type(obj) is _Cache:
        parameters = obj.cache_parameters()
        return new_cache, (obj.__wrapped__, parameters["maxsize"], parameters["typed"]), _state(obj)
    if isinstance(obj, typing.NewType):
        return typing.NewType, (obj.__name__, obj.__supertype__), _state(obj)
    if isinstance(obj, _VARIABLES):
        return type(obj), (obj.__name__,)
    if isinstance(obj, _ALIASES):
        return new_alias, (obj.__name__, _value_of(obj), obj.__type_params__)
    default, registry = obj.__wrapped__, dict(obj.registry)
    return functools.singledispatch, (default,), registry, None, None, register_all


def has_name(obj: Any) -> bool:
    """Whether pickle would find this very object by its module and name, in this process."""
    found = sys.modules.get(getattr(obj, "__module__", ""))
    for part in getattr(obj, "__qualname__", getattr(obj, "__name__", "")).split("."):
        found = getattr(found, part, None)
    return found is obj


def new_descriptor(cls: Any, function: Callable[..., Any]) -> Any:
    """A subclass's constructor may take other arguments, so only the base's is run."""
    descriptor = object.__new__(cls)
    base: Any = next(base for base in _DESCRIPTORS if issubclass(cls, base))
    base.__init__(descriptor, function)
    return descriptor


def new_cache(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def new_alias(name: str, value: object, parameters: tuple[object, ...]) -> Any:
    return _ALIASES[0](name, value, type_params=parameters)


def register_all(function: Any, registry: dict[type, Callable[..., Any]]) -> None:
    functools.update_wrapper(function, function.__wrapped__)  # That may have been empty so far.
    for cls, implementation in registry.items():
        function.register(cls, implementation)


def _state(obj: object) -> dict[str, Any]:
    return {name: value for name, value in vars(obj).items() if name not in _NOT_STATE}


def _value_of(alias: Any) -> object:
    """An alias cannot be changed once it is made, so one that refers to itself loses its value."""
    try:
        value = alias.__value__
    except NameError:  # It names what exists only for type checkers.
        return Any
    return Any if _mentions(value, alias, set()) else value


def _mentions(value: Any, alias: object, seen: set[int]) -> bool:
    if value is alias or id(value) in seen:
        return value is alias
    seen.add(id(value))
    parts = [*typing.get_args(value), typing.get_origin(value)]
    if isinstance(value, list):  # The parameters of a Callable.
        parts = value
    elif isinstance(value, _ALIASES):
        parts = [getattr(value, "__value__", None)]
    return any(_mentions(part, alias, seen) for part in parts)


def _travels_by_value(module: str) -> bool:
    registered = ("__main__", *cloudpickle.list_registry_pickle_by_value())
    return any(f"{module}.".startswith(f"{name}.") for name in registered)
