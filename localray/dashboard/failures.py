"""Failed attempts and constructors. Those with one name, class of error and message are one row."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from localray.core.ids import creation_task_id
from localray.core.text import without_colours
from localray.dashboard.view import Cells, Folded, Question, Table, TaskName, link_to_log
from localray.protocol.values import CALLER_ENDED, INPUT_FAILED, Failure
from localray.util.state import tables, tasks

_CANCELLED = "TaskCancelledError"
_IDS = re.compile(r"\b[0-9a-f]{8,}\b|\bpid[ =]\d+")
_VALUES = re.compile(r"""\d+|'[^']*'|"[^"]*\"""")
_MOST_VARIANTS = 5  # More messages than this that differ only in their values share a row.
_NAMES_SHOWN = 3


class _Attempt(NamedTuple):
    name: str
    failure: Failure
    id: bytes
    worker: bytes


def table(question: Question) -> Table:
    processes = question.snapshot.processes

    def row(item: tuple[str, list[_Attempt]]) -> tuple[str, Cells]:
        key, attempts = item
        # The first stands for all, since the latest would change while it is being read.
        failure = attempts[0].failure
        headline = _CANCELLED if key == _CANCELLED else _error(failure).partition("\n")[0]
        message = tasks.error_columns(failure)["error_message"].removeprefix("User exception:\n")
        if key != _CANCELLED and (others := len({_kind(a.failure) for a in attempts}) - 1):
            headline += f" (and {others:,} more like it)"
        ran = [attempt for attempt in attempts if attempt.worker in processes]
        linked = [("First", ran[0]), ("Latest", ran[-1])] if ran[1:] else [("Log", a) for a in ran]
        return key, {
            "Name": _names(attempts),
            "Times": len(attempts),
            "Error": Folded(without_colours(headline), without_colours(message)),
            "Log": [
                link
                for text, attempt in linked
                for link in link_to_log(processes[attempt.worker], attempt.id, text)
            ],
        }

    return question.table("failures", _grouped(_attempts(question)), row)


def _attempts(question: Question) -> Iterator[_Attempt]:
    snapshot, selection = question.snapshot, question.selection
    for actor in snapshot.actors:
        death = None if actor["was_constructed"] else tables.death_of(actor)
        if death and isinstance(failure := death.cause, Failure):
            name, id = f"{actor['class_name']}.__init__", bytes.fromhex(actor["actor_id"])
            if selection.has_actor(actor["actor_id"]) or selection.matches(name, failure.message):
                worker = bytes.fromhex(actor["worker_id"] or "")
                yield _Attempt(name, failure, creation_task_id(id), worker)
    for record in snapshot.ended:
        if (failure := record.failure) and (
            selection.has_call(record) or selection.matches(_error(failure), failure.message)
        ):
            yield _Attempt(record.label.name, failure, record.id, record.worker)


def _grouped(attempts: Iterator[_Attempt]) -> Iterator[tuple[str, list[_Attempt]]]:
    """By a lasting key. The newest kind comes first, and all cancels together come last."""
    families: defaultdict[tuple[str, str], list[_Attempt]] = defaultdict(list)
    cancels = []
    for attempt in attempts:
        kind = _kind(attempt.failure)
        if kind.startswith(_CANCELLED):
            cancels.append(attempt)
        else:
            families[attempt.name, _masked(_VALUES, kind)].append(attempt)
    for (name, pattern), family in reversed(families.items()):
        variants: defaultdict[str, list[_Attempt]] = defaultdict(list)
        for attempt in family:
            variants[_kind(attempt.failure)].append(attempt)
        rows = variants if len(variants) <= _MOST_VARIANTS else {pattern: family}
        yield from ((f"{name}\n{kind}", alike) for kind, alike in reversed(rows.items()))
    if cancels:
        yield _CANCELLED, cancels


def _error(failure: Failure) -> str:
    """The class of the error, and then its message."""
    if failure.kind == INPUT_FAILED:
        return f"An argument failed: {failure.exception}"
    if failure.kind == CALLER_ENDED:
        return failure.message
    return failure.exception or f"{failure.kind}: {failure.message}".removesuffix(": ")


def _kind(failure: Failure) -> str:
    error = _error(failure)
    # The runtime's own errors go on with such details as a worker's last words.
    return _masked(_IDS, error if failure.exception else error.partition("\n")[0])


@lru_cache(4096)
def _masked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub("#", text)


def _names(attempts: list[_Attempt]) -> TaskName | str:
    first, *others = names = list(dict.fromkeys(attempt.name for attempt in attempts))
    if not others:
        return TaskName(first)
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
