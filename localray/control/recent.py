"""Remembers things that have ended, for tools and for late questions, within a budget."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

import msgspec

K = TypeVar("K")
V = TypeVar("V")

_MOST_BYTES = 8 * 2**20
_RECORD_BYTES = 2000  # About what a record takes, beside its fields of unbounded size.


class Recent(Generic[K, V]):
    """The latest values. Older ones go when there are too many, or earlier with their owner."""

    def __init__(self, most: int, most_bytes: int = _MOST_BYTES) -> None:
        self._most = most
        self._bytes_left = most_bytes
        self._entries: OrderedDict[K, tuple[V, int, Hashable]] = OrderedDict()
        self._keys_of: dict[Hashable, dict[K, None]] = {}

    def add(self, key: K, value: V, size: int, owner: Hashable = None) -> list[V]:
        """Returns the values that this one displaces. It is kept itself, however large it is."""
        if key in self._entries:
            self._pop(key)
        self._entries[key] = value, size, owner
        self._keys_of.setdefault(owner, {})[key] = None
        self._bytes_left -= size
        displaced = []
        while len(self._entries) > (self._most if self._bytes_left >= 0 else 1):
            displaced.append(self._pop(next(iter(self._entries))))
        return displaced

    def get(self, key: K) -> V | None:
        return self._entries[key][0] if key in self._entries else None

    def values(self) -> list[V]:
        """Oldest first."""
        return [entry[0] for entry in self._entries.values()]

    def forget(self, owner: Hashable) -> None:
        for key in list(self._keys_of.get(owner, ())):
            self._pop(key)

    def _pop(self, key: K) -> V:
        value, size, owner = self._entries.pop(key)
        self._bytes_left += size
        del self._keys_of[owner][key]
        if not self._keys_of[owner]:
            del self._keys_of[owner]
        return value


def footprint(*fields: object) -> int:
    """The bytes of a record, given its fields whose size is up to users."""
    return _RECORD_BYTES + len(msgspec.msgpack.encode(fields))
