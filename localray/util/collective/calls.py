"""What a rank asks of its group. The ranks compare this before any of them changes a value."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from localray.util.collective.types import ReduceOp

FRAME_SIZE = 512  # All that ranks say to each other has this size, so one read gets one message.

_MOST_DIMENSIONS = 32  # Longer shapes would not fit a frame.

# gloo and NCCL combine no others, and a program that runs on one host should run on several.
_NUMBERS = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
_COMPLEX = ("complex64", "complex128")
_LOGICAL = {ReduceOp.SUM: ReduceOp.MAX, ReduceOp.PRODUCT: ReduceOp.MIN}


class GroupError(RuntimeError):
    """Why a group cannot go on, in words that are true for each of its ranks."""


class Call(msgspec.Struct, frozen=True, dict=True, tag=True, array_like=True):
    """Sent by each rank that takes part to all the others, before each step."""

    name: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    op: ReduceOp | None = None
    source: int | None = None
    destination: int | None = None

    @cached_property
    def frame(self) -> bytes:
        return pack(self)

    def matches(self, other: Call) -> bool:
        """A flat array goes with any shape of its size, and dimensions of 1 do not count."""
        ours, theirs = ([n for n in call.shape if n != 1] for call in (self, other))
        is_flat = min(len(ours), len(theirs)) <= 1
        shapes_match = math.prod(ours) == math.prod(theirs) if is_flat else ours == theirs
        return shapes_match and msgspec.structs.replace(other, shape=self.shape) == self

    def __str__(self) -> str:
        words = [
            f"{self.name}({self.op.name})" if self.op else self.name,
            f"of {self.dtype} {self.shape}" if self.dtype else "",
            "" if self.source is None else f"from rank {self.source}",
            "" if self.destination is None else f"to rank {self.destination}",
        ]
        return " ".join(filter(None, words))


class Farewell(msgspec.Struct, tag=True, array_like=True):
    """Sent by a rank that leaves, so that the others report the cause and not a closed socket."""

    reason: str

    @property
    def frame(self) -> bytes:
        return pack(Farewell(self.reason.encode()[: FRAME_SIZE - 32].decode(errors="ignore")))


JOIN = Call("init_collective_group")
BARRIER = Call("barrier")
TRANSFER = "send/recv"  # Both ends make the same call.


@lru_cache(1024)
def describe(
    name: str,
    dtype: Any,
    shape: tuple[int, ...],
    op: ReduceOp | None = None,
    source: int | None = None,
    destination: int | None = None,
) -> Call:
    """`dtype` is numpy's or torch's. A loop repeats its calls, so each is worked out only once."""
    if getattr(dtype, "kind", "f") not in "biufc":
        raise TypeError(f"{name} takes arrays of numbers, but got one of {dtype}.")
    type_name = dtype_name(dtype)
    if op and type_name == "bool":
        op = _LOGICAL.get(op, op)
    elif op and type_name not in (_NUMBERS + _COMPLEX if op is ReduceOp.SUM else _NUMBERS):
        raise TypeError(
            f"{name} cannot take the {op.name} of {type_name}. Convert the values to one of "
            f"{', '.join(_NUMBERS)}."
        )
    shape = tuple(shape) if len(shape) <= _MOST_DIMENSIONS else (math.prod(shape),)
    return Call(name, type_name, shape, op, source, destination)


def dtype_name(dtype: Any) -> str:
    """The same for numpy's type and for torch's."""
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def pack(message: object) -> bytes:
    encoded = msgspec.msgpack.encode(message)
    assert len(encoded) + 2 <= FRAME_SIZE
    return (len(encoded).to_bytes(2, "little") + encoded).ljust(FRAME_SIZE, b"\0")


def unpack(frame: bytes, kind: Any = Call | Farewell) -> Any:
    return msgspec.msgpack.decode(frame[2 : 2 + int.from_bytes(frame[:2], "little")], type=kind)
