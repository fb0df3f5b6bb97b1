"""The ended attempts of calls, undecoded, so that only a tool that asks for them pays to decode."""

from collections import Counter, OrderedDict
from itertools import takewhile

from localray.protocol.messages import TaskHistory

ATTEMPTS_KEPT = 100_000
BYTES_KEPT = 2**25
_BATCH_OVERHEAD = 500  # About what the objects around a batch take up, in bytes.


class History:
    def __init__(self) -> None:
        self.added = 0  # How many batches were ever added, including those since dropped.
        self._batches: OrderedDict[int, tuple[bytes, TaskHistory]] = OrderedDict()  # With its job.
        self._by_job: dict[bytes, set[int]] = {}
        self._envs: dict[str, str] = {}  # All batches share these strings.
        self._env_uses: Counter[str] = Counter()
        self._attempts = self._bytes = 0

    def add(self, job: bytes, batch: TaskHistory) -> None:
        for digest, env in batch.envs.items():
            self._bytes += 0 if digest in self._envs else len(env)
            self._env_uses[digest] += 1
            batch.envs[digest] = self._envs.setdefault(digest, env)
        self._batches[self.added] = job, batch
        self._by_job.setdefault(job, set()).add(self.added)
        self.added += 1
        self._attempts += batch.count
        self._bytes += len(batch.records) + _BATCH_OVERHEAD
        while len(self._batches) > 1:
            number, (_, oldest) = next(iter(self._batches.items()))
            if self._attempts - oldest.count < ATTEMPTS_KEPT and self._bytes <= BYTES_KEPT:
                break
            self._drop(number)

    def forget(self, job: bytes) -> None:
        for number in list(self._by_job.get(job, ())):
            self._drop(number)

    def since(self, seen: int) -> list[TaskHistory]:
        """The batches that are still kept, but for the first `seen` ever added."""
        numbers = list(takewhile(lambda number: number >= seen, reversed(self._batches)))
        found, given = [], set[str]()
        for _, batch in map(self._batches.__getitem__, reversed(numbers)):
            new = {digest: env for digest, env in batch.envs.items() if digest not in given}
            given.update(new)
            found.append(TaskHistory(batch.records, batch.count, new))
        return found

    def _drop(self, number: int) -> None:
        job, batch = self._batches.pop(number)
        self._by_job[job].remove(number)
        if not self._by_job[job]:
            del self._by_job[job]
        self._attempts -= batch.count
        self._bytes -= len(batch.records) + _BATCH_OVERHEAD
        for digest in batch.envs:
            self._env_uses[digest] -= 1
            if not self._env_uses[digest]:
                del self._env_uses[digest]
                self._bytes -= len(self._envs.pop(digest))
