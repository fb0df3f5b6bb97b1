"""Control's small services: the key-value store and the error channel."""

import time
from collections.abc import Iterable

from localray.control.records import Job
from localray.core.text import byte_size
from localray.protocol import messages as m
from localray.protocol.peer import Peer
from localray.protocol.specs import JOBS
from localray.protocol.values import Failure

_KEY_VALUE_BYTES = 2**30
_ENTRY_BYTES = 300  # About what a table takes for each entry, beside the entry's own bytes.


class KeyValueStore:
    def __init__(self) -> None:
        self._spaces: dict[bytes, dict[bytes, bytes]] = {}
        self._size = 0

    def get(self, namespace: bytes, key: bytes) -> bytes | None:
        return self._spaces.get(namespace, {}).get(key)

    def put(self, namespace: bytes, key: bytes, value: bytes, overwrite: bool) -> bool | Failure:
        """Returns whether the key existed. Keys have no owner, so a full store must refuse."""
        old = self.get(namespace, key)
        if old is not None and not overwrite:
            return True
        size = self._size + _size(namespace, key, value) - _size(namespace, key, old)
        if size > _KEY_VALUE_BYTES and namespace != JOBS:
            return Failure(
                "RaySystemError",
                f"Cannot store {byte_size(len(value))} more: the key-value store holds "
                f"{byte_size(self._size)} of at most {byte_size(_KEY_VALUE_BYTES)}. Delete some "
                "keys, or keep large values in objects.",
            )
        self._spaces.setdefault(namespace, {})[key] = value
        self._size = size
        return old is not None

    def keys(self, namespace: bytes, prefix: bytes) -> list[bytes]:
        return [key for key in self._spaces.get(namespace, ()) if key.startswith(prefix)]

    def delete(self, namespace: bytes, key: bytes, as_prefix: bool) -> int:
        space = self._spaces.get(namespace, {})
        keys = self.keys(namespace, key) if as_prefix else [key] * (key in space)
        for each in keys:
            self._size -= _size(namespace, each, space.pop(each))
        if not space:
            self._spaces.pop(namespace, None)
        return len(keys)


def _size(namespace: bytes, key: bytes, value: bytes | None) -> int:
    return 0 if value is None else len(namespace) + len(key) + len(value) + _ENTRY_BYTES


class ErrorChannel:
    def __init__(self) -> None:
        self.subscribers: dict[Peer, None] = {}

    def publish(self, type: str, text: str, jobs: Iterable[Job]) -> None:
        for subscriber in self.subscribers:
            subscriber.send(m.ClusterError(type, text, time.time()))
        for job in jobs:
            job.notify(text)
