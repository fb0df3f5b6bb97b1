"""What the page's filter picks out: texts that contain it, and all that belongs to what it names.

It names a process by its pid, an actor by a part of its name or class, and anything by its id.
"""

import re
from collections.abc import Iterable
from functools import cache

from localray.core.ids import JOB_ID_SIZE
from localray.dashboard.snapshot import Snapshot
from localray.protocol.specs import TaskRecord
from localray.util.state.query import Row

_PID = re.compile(r"(?:pid[= ]?)?([0-9]{1,10})")
_SHORTEST_ID = 4  # Fewer digits would be the start of too many.


class Selection:
    def __init__(self, filter: str, snapshot: Snapshot, jobs: list[Row]) -> None:
        self._text = filter.strip().casefold()
        self._has_name = cache(self.matches)
        pid = int(match[1]) if (match := _PID.fullmatch(self._text)) else None
        processes = snapshot.processes.values() if self._text else ()
        by_pid = [process for process in processes if process.pid == pid]
        self._is_pid = bool(by_pid)
        # A pid is not to be found inside a longer number.
        self._pattern = re.compile(rf"\b{pid}\b" if by_pid else re.escape(self._text))

        self._jobs = {p.job_id for p in by_pid if p.is_driver}
        self._jobs |= {p.job_id for p in processes if p.job_id == self._text}
        self._jobs |= {
            job["job_id"]
            for job in jobs
            if job["job_id"] and (job["submission_id"] or "").casefold() == self._text
        }
        self._actors = {
            actor["actor_id"]
            for actor in (snapshot.actors if self._text else ())
            if self.matches(actor["name"], actor["class_name"])
            or self.is_id(actor["actor_id"], actor["node_id"], actor["placement_group_id"])
            or actor["job_id"] in self._jobs
        }
        chosen = by_pid + [
            process
            for process in processes
            if process.job_id in self._jobs
            or self.is_id(process.id, process.node_id)
            or (process.actor and process.actor["actor_id"] in self._actors)
        ]
        self._processes = {process.id for process in chosen}
        self._actors |= {process.actor["actor_id"] for process in chosen if process.actor}

    def __bool__(self) -> bool:
        return bool(self._text)

    def matches(self, *texts: str | None) -> bool:
        return not self._text or any(self._pattern.search(t.casefold()) for t in texts if t)

    def is_id(self, *ids: str | None) -> bool:
        may_be = len(self._text) >= _SHORTEST_ID and not self._is_pid
        return may_be and any(id.startswith(self._text) for id in ids if id)

    def has_job(self, id: str | None) -> bool:
        return not self._text or id in self._jobs

    def has_actor(self, id: str) -> bool:
        return not self._text or id in self._actors

    def has_process(self, id: str) -> bool:
        return not self._text or id in self._processes

    def has_call(self, record: TaskRecord) -> bool:
        return (
            self._has_name(record.label.name)
            or record.worker.hex() in self._processes
            or record.label.actor.hex() in self._actors
            or record.id[-JOB_ID_SIZE:].hex() in self._jobs
            or self.is_id(record.id.hex())
        )

    def calls(self, records: Iterable[TaskRecord]) -> Iterable[TaskRecord]:
        return filter(self.has_call, records) if self._text else records
