"""One look at a cluster's calls and processes, which most views are made from."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from localray.protocol.logs import stream_name
from localray.protocol.specs import TaskRecord
from localray.util.state import spans
from localray.util.state.query import Row


class Process(NamedTuple):
    """A driver or a worker, living or not. Ids are in hex."""

    id: str
    job_id: str
    node_id: str
    pid: int
    is_driver: bool
    actor: Row | None = None  # If this is its latest process.
    ending: str = ""  # Why it has ended, if it has.

    @property
    def title(self) -> str:
        if self.actor is None:
            return f"{'driver' if self.is_driver else 'worker'} pid={self.pid}"
        name = f" {self.actor['name']!r}" if self.actor["name"] else ""
        return f"{self.actor['class_name']}{name} pid={self.pid}"

    @property
    def log(self) -> str:
        """The key of its stdout. A driver prints where it was started."""
        return "" if self.is_driver else f"{self.node_id}/{stream_name(self.pid, is_stderr=False)}"


def index_processes(jobs: list[Row], workers: list[Row], actors: list[Row]) -> dict[bytes, Process]:
    actor_in = {actor["worker_id"]: actor for actor in actors}
    found = [
        Process(job["driver_id"], job["job_id"], job["node_id"], job["pid"], is_driver=True)
        for job in jobs
    ]
    found += [
        Process(
            id := worker["worker_id"],
            worker["job_id"],
            worker["node_id"],
            worker["pid"],
            is_driver=False,
            actor=actor_in.get(id),
            ending=worker["exit_detail"] or "",
        )
        for worker in workers
    ]
    return {bytes.fromhex(process.id): process for process in found}


@dataclass
class Snapshot:
    ended: list[TaskRecord]
    unfinished: list[TaskRecord]
    silent: dict[bytes, float]  # Callers that do not answer, and when each last did, or else 0.
    processes: dict[bytes, Process]
    workers: list[Row]
    actors: list[Row]
    groups: list[Row]
    demands: list[Row]
    moment: float

    @cached_property
    def by_pid(self) -> dict[object, Process]:
        """Without those whose pid is another's too, as on another host."""
        counts = Counter(process.pid for process in self.processes.values())
        return {p.pid: p for p in self.processes.values() if counts[p.pid] == 1}

    @cached_property
    def tracks(self) -> list[spans.Track]:
        records = [*self.ended, *self.unfinished]
        return list(spans.tracks(records, self.workers, self.actors, self.moment))
