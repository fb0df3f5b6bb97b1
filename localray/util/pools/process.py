"""One process of a job pool: the actor that runs the user's functions.

In the standard library, the globals that an initializer sets are seen by every later job. Here the
functions of a script travel by value, and each message brings them a new dict of globals. So the
process keeps the initializer's dict, and copies its values to and from the dict of each job.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from time import perf_counter
from types import FunctionType
from typing import Any

from localray.util.pools.batch_socket import ProcessEnd
from localray.util.pools.copying import PackedCopy, pack, unpack
from localray.util.pools.errors import call_user_code

Function = Callable[..., Any]
Globals = dict[str, Any]
# The function if the process lacks it, the arguments of each job, a probe from `globals_probe`, and
# the length of the pool's list of known code. They travel as one argument, because Ray pickles each
# argument on its own.
Request = tuple[PackedCopy | None, list[PackedCopy], FunctionType | None, int]
# The result that no report holds, the seconds that the jobs took, and new known code.
Reply = tuple[PackedCopy | None, float, list[object]]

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
        self._socket: ProcessEnd | None = None

    def initialize(self, message: tuple[PackedCopy, FunctionType]) -> bool:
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

    def connect(self, address: str, token: bytes) -> bool:
        """Open the socket that batches need. It fails if the pool is on another host."""
        try:
            self._socket = ProcessEnd(address, token)
        except OSError:
            return False
        return True

    def run(self, request: Request) -> Reply:
        """Run one job or a batch. An error ends the batch, and is raised as the call's own."""
        code, jobs, probe, known_code_count = request
        run_job = functools.partial(self._run_job, code, probe.__globals__ if probe else {})
        if self._socket:
            self._socket.keep_known_code(known_code_count)
        started = perf_counter()
        result = run_job(jobs[0]) if len(jobs) == 1 else self._run_batch(run_job, jobs)
        seconds = perf_counter() - started
        return result, seconds, self._socket.learn_code(result) if self._socket else []

    def _run_batch(
        self, run_job: Callable[[PackedCopy], PackedCopy], jobs: list[PackedCopy]
    ) -> PackedCopy | None:
        """Follows the rules in `batch_socket`, and returns the result that it has not reported."""
        if not self._socket:  # The runtime has restarted this actor.
            return None
        result: PackedCopy = b""
        for arguments in jobs:
            if not self._socket.report(result):
                return result
            if self._socket.is_recalled():
                return None
            result = run_job(arguments)
        return result

    def _run_job(
        self, code: PackedCopy | None, request_globals: Globals, arguments: PackedCopy
    ) -> PackedCopy:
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
