"""The objects in the stores and their holders, as `localray memory` has them."""

from collections import Counter, defaultdict
from typing import Any

from localray.core.text import byte_size
from localray.dashboard.view import Cells, Question, Table, fold, link_to, short
from localray.util.state.query import Row

_MEANS = {
    "argument": "arguments of calls",
    "constructor": "arguments of its constructor",
    "job": "refs pickled by hand",
    "lineage": "lineage",
    "mapping": "arrays that view them",
    "ref": "refs",
    "result": "results on their way",
}


def view(question: Question) -> dict[str, Any]:
    objects, selection = question.sources.objects.get(question.ask), question.selection

    def is_chosen(stored: Row, holder: Row | None = None) -> bool:
        holders = [holder] if holder else stored["holders"]
        return (
            selection.matches(stored["call_site"])
            or selection.is_id(stored["object_id"], *stored["node_ids"])
            or any(selection.has_process(h["id"]) or selection.matches(h["text"]) for h in holders)
        )

    holds = [(o, holder) for o in objects for holder in o["holders"] if is_chosen(o, holder)]
    return {
        "totals": {"stored": byte_size(sum(stored["object_size"] for stored in objects))},
        "tables": {
            "holders": _holders(question, holds),
            "objects": question.table("objects", filter(is_chosen, objects), _object),
        },
    }


def _object(stored: Row) -> tuple[str, Cells]:
    return stored["blob_id"], {
        "Object": stored["object_id"] or "(no ref is left)",
        "Size": byte_size(stored["object_size"]),
        "Nodes": ", ".join(map(short, stored["node_ids"])),
        "Held by": fold("\n".join(holder["text"] for holder in stored["holders"])),
        "Made at": stored["call_site"] or "",
    }


def _holders(question: Question, holds: list[tuple[Row, Row]]) -> Table:
    """An object counts once for each of its holders, in however many ways that holds it."""
    sizes: defaultdict[str, dict[str, int]] = defaultdict(dict)
    means: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for stored, holder in holds:
        sizes[holder["id"]][stored["blob_id"]] = stored["object_size"]
        means[holder["id"]][holder["kind"]] += 1
    processes = {process.id: process for process in question.snapshot.processes.values()}

    def name(id: str) -> str:
        if "constructor" in means[id]:
            return f"the actor {id}"
        if "job" in means[id]:
            return f"the job {id}"
        return f"the process {short(id)}" if id else "a transfer"

    def row(id: str) -> tuple[str, Cells]:
        return id, {
            "Holder": link_to(processes.get(id)) or name(id),
            "Objects": len(sizes[id]),
            "Total": byte_size(sum(sizes[id].values())),
            "Through": ", ".join(f"{_MEANS[k]} ({n:,})" for k, n in means[id].most_common()),
        }

    return question.table("holders", sorted(sizes, key=lambda id: -sum(sizes[id].values())), row)
