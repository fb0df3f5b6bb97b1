"""One process of a pool: the actor that runs the user's functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from localray.util.pools.errors import guarded
from localray.util.pools.parcel import Parcel, pack, unpack

Function = Callable[..., Any]
Globals = dict[str, Any]
# A routine, its work and a window. They are one argument, because Ray pickles each on its own.
Order = tuple[Parcel | None, Parcel, FunctionType | None]

# The ways to apply a function to the work of one job. The builtin `map` would mistake a
# StopIteration from the function for the end of the work.
WAYS: dict[str, Callable[[Function, Any], Any]] = {
    "apply": lambda function, call: function(*call[0], **call[1]),
    "map": lambda function, items: [function(item) for item in items],
    "starmap": lambda function, items: [function(*item) for item in items],
}


def window_on(initializer: Function) -> FunctionType:
    """A function that does nothing, but has the initializer's globals.

    The functions of a script travel by value, and each message brings them a new dict of globals.
    A window that is sent in the same message shows the receiver that dict.
    """
    while isinstance(initializer, functools.partial):
        initializer = initializer.func
    return FunctionType(
        (lambda: None).__code__, getattr(inspect.unwrap(initializer), "__globals__", {})
    )


class PoolProcess:
    def __init__(self) -> None:
        self._routine: tuple[Function, str] | None = None
        self._routine_globals: Globals = {}
        self._home: Globals = {}  # The initializer's.
        self._lasting: list[str] = []  # The names there that later functions must see.

    def initialize(self, message: tuple[Parcel, FunctionType]) -> bool:
        """Returns whether jobs must bring a window."""
        parcel, window = message
        initializer, args = unpack(parcel)
        self._home = window.__globals__
        helpers = {name: f for name, f in self._home.items() if type(f) is FunctionType}
        guarded(initializer, *args)
        self._lasting = [
            name
            for name, value in self._home.items()
            if not name.startswith("__") and not (name in helpers and helpers[name] is value)
        ]
        return bool(self._lasting)

    def run(self, order: Order | bytes) -> Parcel:
        """Without a routine, use the last one again. Bare bytes are work that needs no code."""
        routine, work, window = (None, order, None) if isinstance(order, bytes) else order
        arrived = window.__globals__ if window else {}
        if routine:
            self._routine, self._routine_globals = unpack(routine), arrived
        assert self._routine
        function, way = self._routine
        lent = {name: self._home[name] for name in self._lasting if name in self._home}
        borrowers = self._routine_globals, arrived
        for names in borrowers:
            names.update(lent)
        try:
            return pack(guarded(WAYS[way], function, unpack(work)))
        finally:
            for names in borrowers:
                for name, value in lent.items():
                    if names.get(name, value) is not value:
                        self._home[name] = names[name]
