"""The event log: what has happened to nodes, jobs, actors and workers, and why."""

import itertools
import time
from collections import defaultdict
from operator import attrgetter

import msgspec

from localray.control.recent import Recent
from localray.control.records import Job, Node, Worker
from localray.protocol.messages import Event, Severity, Subject
from localray.protocol.specs import JOB_SERVER, ActorSpec

# Each subject has one budget for its routine events and one for its troubles. So no number of
# actors that come and go displaces a crash, or a node's death.
BYTES_KEPT = 2**19
LONGEST_MESSAGE = 2000
_EVENT_BYTES = 800  # About what the objects of an event take up, beside its text.


class Events:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._kept: dict[tuple[Subject, bool], Recent[int, Event]] = defaultdict(
            lambda: Recent(BYTES_KEPT // _EVENT_BYTES, BYTES_KEPT)
        )

    def add(self, subject: Subject, severity: Severity, text: str, facts: dict[str, str]) -> None:
        text = text.strip()
        if len(text) > LONGEST_MESSAGE:  # The end of a traceback matters as much as its start.
            text = f"{text[: LONGEST_MESSAGE // 2]}\n...\n{text[-LONGEST_MESSAGE // 2 :]}"
        event = Event(next(self._numbers), time.time(), subject, severity, text, facts)
        size = _EVENT_BYTES + len(msgspec.msgpack.encode(event))
        self._kept[subject, severity == "INFO"].add(event.number, event, size)

    def listing(self) -> list[Event]:
        """Oldest first."""
        events = (event for kept in self._kept.values() for event in kept.values())
        return sorted(events, key=attrgetter("number"))

    # In these, `what` is the rest of a sentence that starts with the subject, such as "has died."

    def of_node(self, node: Node, severity: Severity, what: str) -> None:
        self.add("NODE", severity, f"Node {node.describe()} {what}", {"node_id": node.id.hex()})

    def of_job(self, job: Job, severity: Severity, what: str) -> None:
        facts = {"node_id": job.node.id.hex(), "pid": str(job.spec.pid)}
        self._in_job(job, "JOB", severity, f"Job {job.id.hex()} {what}", facts)

    def of_actor(
        self, spec: ActorSpec, job: Job, worker: Worker | None, severity: Severity, what: str
    ) -> None:
        name = f" {spec.name!r}" if spec.name else ""
        facts = {"actor_id": spec.id.hex(), **(_place_of(worker) if worker else {})}
        self._in_job(job, "ACTOR", severity, f"Actor {spec.class_name}{name} {what}", facts)

    def of_worker(self, worker: Worker, severity: Severity, what: str) -> None:
        self._in_job(worker.job, "WORKER", severity, f"A worker {what}", _place_of(worker))

    def _in_job(
        self, job: Job, subject: Subject, severity: Severity, text: str, facts: dict[str, str]
    ) -> None:
        if job.spec.namespace != JOB_SERVER:  # That one reports on the submitted jobs instead.
            self.add(subject, severity, job.mask(text), {"job_id": job.id.hex(), **facts})


def _place_of(worker: Worker) -> dict[str, str]:
    return {"node_id": worker.node.id.hex(), "worker_id": worker.id.hex(), "pid": str(worker.pid)}
