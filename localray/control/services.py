"""Control's small services: the key-value store and the error channel."""

import time
from collections.abc import Iterable

from localray.control.records import Job
from localray.protocol import messages as m
from localray.protocol.peer import Peer


class KeyValueStore:
    def __init__(self) -> None:
        self._spaces: dict[bytes, dict[bytes, bytes]] = {}

    def get(self, namespace: bytes, key: bytes) -> bytes | None:
        return self._spaces.get(namespace, {}).get(key)

    def put(self, namespace: bytes, key: bytes, value: bytes, overwrite: bool) -> bool:
        space = self._spaces.setdefault(namespace, {})
        existed = key in space
        if overwrite or not existed:
            space[key] = value
        return existed

    def keys(self, namespace: bytes, prefix: bytes) -> list[bytes]:
        return [key for key in self._spaces.get(namespace, ()) if key.startswith(prefix)]

    def delete(self, namespace: bytes, key: bytes, as_prefix: bool) -> int:
        space = self._spaces.get(namespace, {})
        keys = self.keys(namespace, key) if as_prefix else [key]
        return sum(space.pop(key, None) is not None for key in keys)


class ErrorChannel:
    def __init__(self) -> None:
        self._subscribers: list[Peer] = []

    def subscribe(self, peer: Peer) -> None:
        self._subscribers = [*(other for other in self._subscribers if not other.closed), peer]

    def publish(self, type: str, text: str, jobs: Iterable[Job]) -> None:
        for subscriber in self._subscribers:
            subscriber.send(m.ClusterError(type, text, time.time()))
        for job in jobs:
            job.notify(text)
