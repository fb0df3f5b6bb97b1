"""A remote function's code, pickled once, and what its runs have shown of its length."""

from __future__ import annotations

from functools import lru_cache
from importlib.util import source_hash
from types import FunctionType

import msgspec

from localray.client.objects.serializer import Keeps, Serializer
from localray.client.objects.table import publication_of
from localray.core.ids import OBJECT_ID_SIZE
from localray.core.text import printable
from localray.protocol.messages import Define
from localray.protocol.values import Packed, Payload, Value, blob_of, inline_size

_WINDOW = 0.006  # Seconds of work that may wait at a worker.
_OVERHEAD = 12e-6  # What even an empty task takes.
_UNPROVEN = 0.004
_FORGETTING = 0.75
_MOST_DEFINITIONS = 256
# A worker that keeps a function keeps the objects that it has captured, so they add to its size.
# That has a cap, or a few functions that share one huge object would be forgotten at every call.
_MOST_CAPTURED = 2**23


def pack_code(serializer: Serializer, code: object, name: str) -> tuple[Payload, Keeps]:
    """Pickle a function or a class, with the import path that its body may rely on."""
    payload, keeps = serializer.pack(code, f"the definition of {name}", name)
    if late := tuple(serializer.modules.late_entries()):
        payload = Packed((payload,)) if isinstance(payload, bytes) else payload
        payload.paths = late
    return payload, keeps


class RunTime:
    """An estimate of how long a function's calls take."""

    __slots__ = ("seconds", "_has_run")

    def __init__(self) -> None:
        self.seconds = _UNPROVEN
        self._has_run = False

    def observe(self, seconds: float) -> None:
        """One long run counts at once. Short ones must prove themselves."""
        estimate = self.seconds
        if seconds < estimate:
            seconds += (estimate - seconds) * _FORGETTING
        self.seconds = seconds if seconds < 1 else 1
        self._has_run = True

    def depth(self, slack: float) -> int:
        """How many of its calls one worker may be given at a time, with this much extra work."""
        return int((_WINDOW + slack) / (self.seconds + _OVERHEAD)) if self._has_run else 0


class RunTimes:
    """The closures of one definition share an estimate, since each may be called only once."""

    def __init__(self) -> None:
        self._of_definition = lru_cache(_MOST_DEFINITIONS)(lambda code, name: RunTime())

    def of(self, function: object) -> RunTime:
        if type(function) is not FunctionType:
            return RunTime()
        # A decorator's wrappers all have one code, so the name tells them apart.
        return self._of_definition(function.__code__, function.__qualname__)


class Function:
    def __init__(
        self, serializer: Serializer, function: object, module: str, name: str, run_time: RunTime
    ) -> None:
        payload, self.keeps = pack_code(serializer, function, name)
        # By content, so that a redefined function is a new one. hashlib would load OpenSSL.
        digest = source_hash(msgspec.msgpack.encode(payload))
        self.serializer = serializer  # It stands for the runtime that this was pickled for.
        self.id = int.from_bytes(digest, "little")
        self.definition = Define(self.id, printable(name), printable(module), payload)
        self.size = _size_of(payload) + min(_captured_size(self.keeps), _MOST_CAPTURED)
        self.publication = publication_of(self.keeps)
        self.run_time = run_time


def _size_of(value: Value) -> int:
    blob = blob_of(value)
    return sum(blob.sizes) if blob else inline_size(value)


def _captured_size(keeps: Keeps) -> int:
    """An object that has no value here yet, or that contains refs, may be of any size."""
    values = [entry.value for entry in keeps if len(entry.id) == OBJECT_ID_SIZE]
    return sum(
        _MOST_CAPTURED
        if value is None or (type(value) is Packed and value.refs)
        else _size_of(value)
        for value in values
    )
