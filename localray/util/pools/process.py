"""One process of a job pool: the actor that runs the user's functions.

In the standard library, the globals that an initializer sets are seen by every later job. Here the
functions of a script travel by value, and each message brings them a new dict of globals. So the
process keeps the initializer's dict, and copies its values to and from the dict of each job.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from localray.util.pools.copying import Packed, pack, unpack
from localray.util.pools.errors import call_user_code

Function = Callable[..., Any]
Globals = dict[str, Any]
# The function if the process lacks it, the job's arguments, and a probe from `globals_probe`. They
# travel as one argument, because Ray pickles each argument on its own.
Request = tuple[Packed | None, Packed, FunctionType | None]

# How a function is called with the arguments of one job. These avoid the builtin `map`, which would
# mistake a StopIteration from the function for the end of the items.
CALL_STYLES: dict[str, Callable[[Function, Any], Any]] = {
    "apply": lambda function, call: function(*call[0], **call[1]),
    "map": lambda function, items: [function(item) for item in items],
    "starmap": lambda function, items: [function(*item) for item in items],
}


def globals_probe(initializer: Function) -> FunctionType:
    """A function that does nothing, but has the initializer's globals.

    Functions of one module that travel in one message share a dict of globals when they arrive. So
    the receiver finds that dict in the probe, however deep in the message the other functions lie.
    """
    while isinstance(initializer, functools.partial):
        initializer = initializer.func
    return FunctionType(
        (lambda: None).__code__, getattr(inspect.unwrap(initializer), "__globals__", {})
    )


class PoolProcess:
    def __init__(self) -> None:
        self._function: tuple[Function, str] | None = None  # The latest, with its call style.
        self._function_globals: Globals = {}
        self._initializer_globals: Globals = {}
        self._shared_names: list[str] = []  # The initializer's globals that jobs must see.

    def initialize(self, message: tuple[Packed, FunctionType]) -> bool:
        """Run the initializer, and return whether requests must bring a probe."""
        packed, probe = message
        initializer, args = unpack(packed)
        self._initializer_globals = names = probe.__globals__
        helpers = {name: value for name, value in names.items() if type(value) is FunctionType}
        call_user_code(initializer, *args)
        self._shared_names = [
            name
            for name, value in names.items()
            if not name.startswith("__") and not (name in helpers and helpers[name] is value)
        ]
        return bool(self._shared_names)

    def run(self, request: Request | bytes) -> Packed:
        """Run one job. Plain bytes are arguments for the latest function."""
        code, arguments, probe = (None, request, None) if isinstance(request, bytes) else request
        request_globals = probe.__globals__ if probe else {}
        if code:
            self._function, self._function_globals = unpack(code), request_globals
        assert self._function
        function, style = self._function
        kept = self._initializer_globals
        shared = {name: kept[name] for name in self._shared_names if name in kept}
        job_globals = self._function_globals, request_globals
        for names in job_globals:
            names.update(shared)
        try:
            return pack(call_user_code(CALL_STYLES[style], function, unpack(arguments)))
        finally:
            for names in job_globals:
                for name, value in shared.items():
                    if names.get(name, value) is not value:
                        kept[name] = names[name]
