"""The dashboard's copy of the task history. Each ended attempt is fetched and decoded once."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from functools import cached_property

from localray.core.clock import now
from localray.protocol import history
from localray.protocol.messages import FollowTasks, Inspect
from localray.protocol.specs import TaskRecord
from localray.util.state import live, spans
from localray.util.state.query import Row
from localray.util.state.source import Ask

KEPT = 100_000
_BYTES_KEPT = 2**25

# A caller with a long queue works hard to list it. So rest in proportion.
_REST = 10
_SHORTEST_REST, _LONGEST_REST = 0.5, 10.0  # Seconds.


@dataclass
class Snapshot:
    ended: list[TaskRecord]
    unfinished: list[TaskRecord]
    workers: list[Row]
    actors: list[Row]
    pending: list[Row]
    moment: float

    @cached_property
    def tracks(self) -> list[spans.Track]:
        """Those of living workers first."""
        records = [*self.ended, *self.unfinished]
        found = spans.tracks(records, self.workers, self.actors, self.moment)
        return sorted(found, key=lambda t: (not t.worker.get("is_alive"), t.worker["node_id"]))


class History:
    """All tabs share it, so that the cluster does no more work for two than for one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ended: deque[TaskRecord] = deque()
        self._sizes: deque[int] = deque()  # Of each of those, when it was encoded.
        self._bytes = 0
        self._seen = 0
        self._latest: Snapshot | None = None
        self._stale_at = 0.0

    def snapshot(self, ask: Ask) -> Snapshot:
        with self._lock:
            if self._latest is None or now() > self._stale_at:
                self._latest = self._fetch(ask)
            return self._latest

    def _fetch(self, ask: Ask) -> Snapshot:
        started = now()
        news = ask(FollowTasks(self._seen))
        self._seen, batches = news.seen, [*news.unfinished, *news.ended]
        rest = min(max(_REST * (now() - started), _SHORTEST_REST), _LONGEST_REST)
        moment = time.time()
        # An attempt that ends while control is asking around is reported both ways, in this order.
        unfinished: dict[tuple[bytes, int], TaskRecord] = {}
        for batch, records in zip(batches, history.unpack(batches), strict=True):
            size = (len(batch.records) + sum(map(len, batch.envs.values()))) // max(1, batch.count)
            for record in records:
                if record.ended:
                    self._keep(record, size)
                    unfinished.pop((record.id, record.attempt), None)
                else:
                    unfinished[record.id, record.attempt] = record
        workers, actors = ask(Inspect("workers")), ask(Inspect("actors"))
        pending = live.pending(ask)
        self._stale_at = now() + rest
        return Snapshot(
            list(self._ended), list(unfinished.values()), workers, actors, pending, moment
        )

    def _keep(self, record: TaskRecord, size: int) -> None:
        self._ended.append(record)
        self._sizes.append(size)
        self._bytes += size
        while len(self._ended) > KEPT or self._bytes > _BYTES_KEPT:
            self._ended.popleft()
            self._bytes -= self._sizes.popleft()
