"""The life of each job.

A job *ends* when its driver leaves. It is *over* once its last worker and actor have gone too,
which a detached actor may put off for ever. It is *forgotten* some hundreds of jobs later.
"""

import itertools
import json
from collections.abc import Callable

import msgspec

from localray.control.recent import Recent, footprint
from localray.control.records import Job, Node
from localray.control.services import KeyValueStore
from localray.core.ids import JobID
from localray.core.text import byte_size
from localray.protocol.messages import JoinAsDriver
from localray.protocol.peer import Peer
from localray.protocol.specs import JOBS, JobSpec

_JOBS_KEPT = 500
_LONGEST_KEPT = 4096  # Characters of the environment and the command line of a job that is over.


class Jobs:
    def __init__(
        self,
        key_values: KeyValueStore,
        on_over: Callable[[Job], object],
        on_forgotten: Callable[[Job], object],
    ) -> None:
        self.active: dict[bytes, Job] = {}  # Those that are not over.
        self._key_values = key_values
        self._on_over = on_over
        self._on_forgotten = on_forgotten
        self._numbers = itertools.count(1)
        self._over: Recent[bytes, Job] = Recent(_JOBS_KEPT)

    def add(self, hello: JoinAsDriver, driver: Peer, node: Node) -> Job:
        number = next(self._numbers)
        id = JobID.from_int(number).binary()
        job = self.active[id] = Job(id, number, hello, driver, node, self._on_left)
        self._key_values.put(JOBS, id, msgspec.msgpack.encode(job.spec), overwrite=True)
        return job

    def get(self, id: bytes) -> Job | None:
        return self.active.get(id) or self._over.get(id)

    def values(self) -> list[Job]:
        """All that are not forgotten, oldest first."""
        return sorted((*self._over.values(), *self.active.values()), key=lambda job: job.number)

    def _on_left(self, job: Job) -> None:
        if job.driver or job.workers or job.actors or not self.active.pop(job.id, None):
            return
        self._key_values.delete(JOBS, job.id, as_prefix=False)
        job.spec = _abridged(job.spec)
        self._on_over(job)
        for forgotten in self._over.add(job.id, job, footprint(job.spec)):
            self._on_forgotten(forgotten)


def _abridged(spec: JobSpec) -> JobSpec:
    """What tools show of a job. The records of its dead actors and workers keep this alive."""
    env = spec.env
    if len(env) > _LONGEST_KEPT:
        env = json.dumps({"omitted": f"It took {byte_size(len(env))}, and its job is over."})
    entrypoint = spec.entrypoint[:_LONGEST_KEPT]
    place = spec.host, spec.ip
    return JobSpec(
        spec.namespace, env, b"", [], spec.pid, entrypoint, *place, submission=spec.submission
    )
