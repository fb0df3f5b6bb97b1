"""Control's small services: the key-value store, the error channel and the task history."""

import time
from collections import deque
from collections.abc import Iterable

from localray.control.records import Job
from localray.protocol import messages as m
from localray.protocol.peer import Peer

_TASKS_KEPT = 100_000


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


class History:
    """Keeps callers' batches undecoded, so that only a tool that asks for them pays to decode."""

    def __init__(self) -> None:
        self._batches: deque[m.TaskHistory] = deque()
        self._count = 0
        self.added = 0  # How many batches were ever added, including those since dropped.

    def add(self, batch: m.TaskHistory) -> None:
        self._batches.append(batch)
        self._count += batch.count
        self.added += 1
        while self._count - self._batches[0].count >= _TASKS_KEPT:
            self._count -= self._batches.popleft().count

    def since(self, seen: int) -> list[bytes]:
        """The records of the batches that are still kept, but for the first `seen` ever added."""
        forgotten = self.added - len(self._batches)
        return [batch.records for batch in list(self._batches)[max(0, seen - forgotten) :]]
