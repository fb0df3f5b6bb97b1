"""The dashboard's copy of the task history. Each ended attempt is fetched and decoded once.

Only its caller knows of an unfinished call. So each caller's last answer is kept, to stand in
while the caller is silent, and to say what it left behind if it dies.
"""

import time
from collections import deque
from itertools import islice
from typing import NamedTuple

from localray.dashboard.snapshot import Process, Snapshot, index_processes
from localray.protocol import history
from localray.protocol.messages import FollowTasks, Inspect, TaskNews
from localray.protocol.specs import TaskRecord
from localray.protocol.values import CALLER_ENDED, Failure
from localray.util.state import tables
from localray.util.state.source import Ask

KEPT = 100_000
_BYTES_KEPT = 2**25
_ABANDONED_BYTES = 100  # About what such a record would take if it were encoded.


class _Answer(NamedTuple):
    calls: dict[bytes, TaskRecord]
    moment: float


class History:
    def __init__(self) -> None:
        self._ended: deque[TaskRecord] = deque()
        self._sizes: deque[int] = deque()  # Of each of those, when it was encoded.
        self._bytes = 0
        self._seen = 0
        self._answers: dict[bytes, _Answer] = {}  # By caller.

    def fetch(self, ask: Ask) -> Snapshot:
        news = ask(FollowTasks(self._seen))
        moment = time.time()
        workers, actors = ask(Inspect("workers")), ask(Inspect("actors"))
        processes = index_processes(ask(Inspect("jobs")), workers, actors)
        self._take_in(news, processes, moment)
        return Snapshot(
            ended=list(self._ended),
            unfinished=[call for each in self._answers.values() for call in each.calls.values()],
            silent=self._silent_callers(news, processes),
            processes=processes,
            workers=workers,
            actors=actors,
            groups=list(tables.placement_groups(ask)),
            demands=ask(Inspect("pending")),
            moment=moment,
        )

    def _take_in(self, news: TaskNews, processes: dict[bytes, Process], moment: float) -> None:
        self._seen = news.seen
        if news.has_gap:  # Any of the calls that were last seen may have ended unseen.
            self._answers.clear()
        for batch, records in zip(news.unfinished, history.unpack(news.unfinished), strict=True):
            self._answers[batch.caller] = _Answer({r.id: r for r in records}, moment)
        # An attempt that ends while control is asking around is reported both ways.
        caller_of = {id: each.calls for each in self._answers.values() for id in each.calls}
        for batch, records in zip(news.ended, history.unpack(news.ended), strict=True):
            size = (len(batch.records) + sum(map(len, batch.envs.values()))) // max(1, batch.count)
            for record in records:
                self._keep(record, size)
                calls = caller_of.get(record.id, {})
                if record.id in calls and calls[record.id].attempt <= record.attempt:
                    del calls[record.id]
        present = {*news.silent, *(batch.caller for batch in news.unfinished)}
        for caller in self._answers.keys() - present:
            self._abandon(self._answers.pop(caller), processes.get(caller), moment)

    def _abandon(self, answer: _Answer, caller: Process | None, moment: float) -> None:
        if caller and not caller.is_driver:
            reason = f"Its caller, {caller.title}, ended before it did. {caller.ending}".strip()
        else:
            reason = "Its program ended before it did."
        failure = Failure(CALLER_ENDED, reason)
        for record in islice(answer.calls.values(), history.MOST_ABANDONED):
            self._keep(history.abandoned(record, failure, moment), _ABANDONED_BYTES)

    def _silent_callers(
        self, news: TaskNews, processes: dict[bytes, Process]
    ) -> dict[bytes, float]:
        """A task that holds the GIL is nothing unusual, and hides no call unless it made some."""
        answers = {id: self._answers.get(id, _Answer({}, 0)) for id in news.silent}
        return {
            id: answer.moment
            for id, answer in answers.items()
            if id in processes and (answer.calls or processes[id].is_driver)
        }

    def _keep(self, record: TaskRecord, size: int) -> None:
        self._ended.append(record)
        self._sizes.append(size)
        self._bytes += size
        while len(self._ended) > KEPT or self._bytes > _BYTES_KEPT:
            self._ended.popleft()
            self._bytes -= self._sizes.popleft()
