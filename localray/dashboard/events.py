"""The event log, from the latest event back."""

from localray.dashboard.view import (
    Cells,
    Moment,
    Question,
    State,
    Table,
    fold,
    link_to,
    link_to_log,
)
from localray.protocol.messages import Event


def view(question: Question) -> dict[str, Table]:
    selection, processes = question.selection, question.snapshot.processes

    def is_chosen(event: Event) -> bool:
        facts = event.facts
        return (
            selection.matches(event.text, event.severity)
            or selection.has_job(facts.get("job_id"))
            or selection.has_actor(facts.get("actor_id", ""))
            or selection.has_process(facts.get("worker_id", ""))
            or selection.is_id(facts.get("node_id"))
        )

    def row(event: Event) -> tuple[str, Cells]:
        process = processes.get(bytes.fromhex(event.facts.get("worker_id", "")))
        return str(event.number), {
            "Time": Moment(event.time),
            "Severity": State(event.severity),
            "Event": fold(event.text),
            "Process": link_to(process, event.facts.get("pid", "")),
            "Log": link_to_log(process),
        }

    chosen = filter(is_chosen, reversed(question.sources.events.get(question.ask)))
    return {"events": question.table("events", chosen, row)}
