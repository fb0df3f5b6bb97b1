"""The user's objects in a run's directory: its trainer's arguments, its result and its error."""

from __future__ import annotations

import json
import sys
from typing import Any

from localray.filesystems.location import Location
from localray.training import codec, runs

_LARGEST = 1 << 20  # Bytes. A model or a table is not worth the time, since a script remakes it.
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class _Meter:
    def __init__(self) -> None:
        self._size = 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _LARGEST:
            raise OverflowError


def encode_small(value: Any) -> Any:
    """As `codec.encode`, but of a value that is large or will not last, only the type is stored."""
    try:
        codec._LastingPickler(_Meter(), 5).dump(value)
    except Exception:
        value = codec.Unloadable(f"<a {type(value).__name__} that was not stored>", None)
    return codec.encode(value)


def encode_error(error: BaseException) -> Any:
    if not isinstance(error, Exception):
        return None
    encoded = encode_small(error)
    return encoded if encoded["pickle"] else codec.encode(RuntimeError(str(error)))


def write_trainer(home: Location, arguments: dict[str, Any]) -> None:
    encoded = {name: encode_small(value) for name, value in arguments.items()}
    content = {"format": runs.FORMAT, "version": runs.VERSION, "python": _PYTHON}
    (home / runs.TRAINER).write(json.dumps({**content, "arguments": encoded}).encode())


def read_trainer(home: Location, replaced: dict[str, Any]) -> dict[str, Any]:
    """The stored arguments, but for those that are given anew."""
    content = runs.read_versioned(home / runs.TRAINER)
    encoded = content["arguments"]
    if content["python"] != _PYTHON:  # The bytecode of one Python can crash another.
        encoded["train_loop_per_worker"] = codec.encode(codec.Unloadable("", None))
    arguments = {name: codec.decode(data) for name, data in encoded.items() if name not in replaced}
    for name, value in arguments.items():
        if codec.find_unloadable(value):
            raise ValueError(
                f"The run in {home} has no {name} that can be loaded. Pass {name} to restore()."
            )
    return arguments | replaced
