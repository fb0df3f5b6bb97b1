"""Identifiers, with Ray's sizes. The runtime passes raw bytes; these classes are for users.

Ids nest, so one can be read out of another:

    object id = task id (24) + index of the result (4)
    task id   = counter (8) + random bytes of the submitter (12) + job id (4)
    actor id  = random bytes (12) + job id (4)
"""

from __future__ import annotations

import os
from typing import ClassVar, TypeVar

JOB_ID_SIZE = 4
ACTOR_ID_SIZE = 16
TASK_ID_SIZE = 24
OBJECT_ID_SIZE = 28

_Id = TypeVar("_Id", bound="BaseID")


def creation_task_id(actor: bytes) -> bytes:
    """The id of the task that runs an actor's constructor."""
    return b"\xff" * (TASK_ID_SIZE - ACTOR_ID_SIZE) + actor


def check_id(kind: str, binary: bytes, size: int) -> None:
    if not isinstance(binary, bytes):
        raise TypeError(f"{kind} takes bytes, not {type(binary).__name__}. For text, use from_hex.")
    if len(binary) != size:
        raise ValueError(f"{kind} takes {size} bytes, but got {len(binary)}.")


class BaseID:
    __slots__ = ("_binary",)
    _SIZE: ClassVar[int]

    def __init__(self, id: bytes) -> None:
        check_id(type(self).__name__, id, self._SIZE)
        self._binary = id

    @classmethod
    def size(cls) -> int:
        """The length of such an id, in bytes."""
        return cls._SIZE

    @classmethod
    def nil(cls: type[_Id]) -> _Id:
        """The id that stands for none."""
        return cls(b"\xff" * cls._SIZE)

    @classmethod
    def from_random(cls: type[_Id]) -> _Id:
        return cls(os.urandom(cls._SIZE))

    @classmethod
    def from_binary(cls: type[_Id], id_bytes: bytes) -> _Id:
        return cls(id_bytes)

    @classmethod
    def from_hex(cls: type[_Id], hex_id: str | bytes) -> _Id:
        return cls(bytes.fromhex(hex_id.decode() if isinstance(hex_id, bytes) else hex_id))

    def binary(self) -> bytes:
        return self._binary

    def hex(self) -> str:
        return self._binary.hex()

    def is_nil(self) -> bool:
        """Whether this is the id that stands for none."""
        return self == self.nil()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._binary == self._binary

    def __hash__(self) -> int:
        return hash(self._binary)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.hex()})"

    def __reduce__(self) -> tuple[type[BaseID], tuple[bytes]]:
        return type(self), (self._binary,)


class JobID(BaseID):
    """Identifies one driver's run, from `init` to `shutdown`."""

    __slots__ = ()
    _SIZE = JOB_ID_SIZE

    @classmethod
    def from_int(cls, value: int) -> JobID:
        return cls(value.to_bytes(JOB_ID_SIZE, "little"))

    def int(self) -> int:
        return int.from_bytes(self._binary, "little")


class TaskID(BaseID):
    """Identifies a task or an actor call. Its retries share it."""

    __slots__ = ()
    _SIZE = TASK_ID_SIZE

    def job_id(self) -> JobID:
        """The job that submitted the task."""
        return JobID(self._binary[-JOB_ID_SIZE:])


class ActorID(BaseID):
    """Identifies an actor, across its restarts."""

    __slots__ = ()
    _SIZE = ACTOR_ID_SIZE

    @property
    def job_id(self) -> JobID:
        """The job that created the actor."""
        return JobID(self._binary[-JOB_ID_SIZE:])


class NodeID(BaseID):
    """Identifies a node."""

    __slots__ = ()
    _SIZE = 28


class WorkerID(BaseID):
    """Identifies the process of a worker or a driver."""

    __slots__ = ()
    _SIZE = 28


class PlacementGroupID(BaseID):
    """Identifies a placement group."""

    __slots__ = ()
    _SIZE = 18
