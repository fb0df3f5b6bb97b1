"""Checks a call's arguments where it is made, rather than in a worker."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

from localray.core import hints

# Each parameter's name, kind and whether it has a default: plain data, so it can travel.
Parameters = tuple[tuple[str, int, bool], ...]

_Parameter = inspect.Parameter
ANYTHING: Parameters = (
    ("args", int(_Parameter.VAR_POSITIONAL), False),
    ("kwargs", int(_Parameter.VAR_KEYWORD), False),
)
_MOST_SHAPES = 256


def parameters_of(function: Callable[..., Any], *, drop_self: bool = False) -> Parameters:
    try:
        # A decorator may supply arguments itself, so what it wraps is no guide.
        found = list(hints.signature(function, follow_wrapped=False).parameters.values())
    except (TypeError, ValueError):
        return ANYTHING  # Some built-in functions do not say.
    if drop_self and found and found[0].kind <= _Parameter.POSITIONAL_OR_KEYWORD:
        del found[0]
    return tuple((p.name, int(p.kind), p.default is not p.empty) for p in found)


class Signature:
    __slots__ = ("accepted", "_name", "_parameters")

    def __init__(self, name: str, parameters: Parameters) -> None:
        self.accepted: set[object] = set()  # Shapes of calls: a count, with any keywords.
        self._name = name
        self._parameters = parameters

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shape = (len(args), *kwargs) if kwargs else len(args)
        if shape in self.accepted:
            return
        signature = inspect.Signature(
            [
                _Parameter(name, kind, default=... if has_default else _Parameter.empty)  # type: ignore[arg-type]
                for name, kind, has_default in self._parameters
            ]
        )
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            expected = str(signature).replace("=Ellipsis", "=...")
            raise TypeError(f"{error}. The signature is {self._name}{expected}.") from None
        if len(self.accepted) < _MOST_SHAPES:
            self.accepted.add(shape)


def signature_of(name: str, function: Callable[..., Any]) -> Signature:
    """The closures of one definition share theirs, since a program may make one for each call."""
    if type(function) is not FunctionType or vars(function):
        return Signature(name, parameters_of(function))
    defaults = len(function.__defaults__ or ()), *(function.__kwdefaults__ or ())
    known = _known_for(name, function.__code__, defaults)
    if not known:
        known.append(Signature(name, parameters_of(function)))
    return known[0]


@lru_cache(256)
def _known_for(name: str, code: object, defaults: object) -> list[Signature]:
    """A place for the signature. Caching by the function would keep what it encloses alive."""
    return []
