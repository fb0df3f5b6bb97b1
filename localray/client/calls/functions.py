"""A remote function's code, pickled once, and what its runs have shown of its length."""

from __future__ import annotations

from functools import lru_cache
from importlib.util import source_hash
from types import FunctionType

import msgspec

from localray.client.objects.serializer import Keeps, Serializer
from localray.client.objects.table import publication_of
from localray.core.text import printable
from localray.protocol.messages import Define
from localray.protocol.values import Packed, Payload, inline_size

_WINDOW = 0.006  # Seconds of work that may wait at a worker.
_OVERHEAD = 12e-6  # What even an empty task takes.
_UNPROVEN = 0.004
_FORGETTING = 0.75
_MOST_DEFINITIONS = 256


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
    __slots__ = ("serializer", "id", "definition", "size", "publication", "run_time", "_keeps")

    def __init__(
        self, serializer: Serializer, function: object, module: str, name: str, run_time: RunTime
    ) -> None:
        payload, self._keeps = pack_code(serializer, function, name)
        # By content, so that a redefined function is a new one. hashlib would load OpenSSL.
        digest = source_hash(msgspec.msgpack.encode(payload))
        self.serializer = serializer  # It stands for the runtime that this was pickled for.
        self.id = int.from_bytes(digest, "little")
        self.definition = Define(self.id, printable(name), printable(module), payload)
        self.size = inline_size(payload) + sum(_blob_sizes(payload))
        self.publication = publication_of(self._keeps)
        self.run_time = run_time


def _blob_sizes(payload: Payload) -> tuple[int, ...]:
    return payload.blob.sizes if isinstance(payload, Packed) and payload.blob else ()
