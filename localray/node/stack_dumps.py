"""Gets the stacks of workers that cannot run Python code just now, from their faulthandlers."""

import os
import re
import time
from collections.abc import Iterator

from localray.core.clock import now
from localray.protocol import stacks
from localray.protocol.messages import ProcessStack, ThreadStack

_TIMEOUT = 2.0  # Seconds.
_QUIET = 0.1  # A dump has no mark at its end, so it counts as whole once it has stopped growing.

_THREAD = re.compile(r"^(?:Current t|T)(hread .*) \(most recent call first\):$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def force(node_directory: bytes, pids: dict[bytes, int]) -> list[ProcessStack]:
    """Signal the workers and wait for their dumps. One that is stopped or has ended is left out."""
    paths = {id: stacks.dump_path(node_directory, id) for id in pids}
    dumps = {id: "" for id, pid in pids.items() if _signal(pid, paths[id])}
    deadline = now() + _TIMEOUT
    while dumps and now() < deadline:
        time.sleep(_QUIET)
        before, dumps = dumps, {id: _read(paths[id]) for id in dumps}
        if dumps == before and all(dump.endswith("\n") for dump in dumps.values()):
            break
    return [
        ProcessStack(id, [], stacks.worth_showing(list(_parse(dump)), is_busy=True))
        for id, dump in dumps.items()
        if dump
    ]


def forget(node_directory: bytes, worker: bytes) -> None:
    try:
        os.unlink(stacks.dump_path(node_directory, worker))
    except OSError:
        return


def _signal(pid: int, path: bytes) -> bool:
    try:
        os.truncate(path, 0)
        os.kill(pid, stacks.SIGNAL)
    except OSError:
        return False
    return True


def _read(path: bytes) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _parse(dump: str) -> Iterator[ThreadStack]:
    _, *parts = _THREAD.split(dump)
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        places = [(file, int(line), function) for file, line, function in _FRAME.findall(body)]
        yield stacks.describe(f"T{name}", reversed(places))
