"""Which logs there are, and the last lines of the chosen one that match a search."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from localray.core.text import byte_size, without_colours
from localray.dashboard import jobs
from localray.dashboard.snapshot import Process
from localray.dashboard.view import Question, short
from localray.protocol.logs import pid_of, stream_name
from localray.protocol.messages import LogPiece
from localray.util.state import live
from localray.util.state.logs import Log

_FIRST_LINES = 1000
_MOST_BYTES = 2**23  # That are searched or shown.
_MOST_CHOICES = 2000


class Excerpt(NamedTuple):
    text: str = ""
    has_more: bool = False  # A request for more lines would get some.
    note: str = ""  # What is left out.


def view(question: Question) -> dict[str, Any]:
    """With a `task`, its lines in both streams of the worker, the second as `errors`."""
    workers = {(p.node_id, p.pid): p for p in question.snapshot.processes.values() if p.log}
    choices = _choices(question, workers)
    chosen, task = _choose(question, choices), question.parameters.get("task", "")
    node, _, name = chosen.partition("/")
    worker = workers.get((node, pid_of(name) or 0))
    errors, notes = Excerpt(), list[str]()
    if chosen.startswith(jobs.LOG_PREFIX):
        output = _read(question, jobs.log_backwards(question.ask, name))
    elif task and (pid := pid_of(name)):
        streams = (Log(node, stream_name(pid, is_stderr=each), task) for each in (False, True))
        output, errors = (_read(question, log.backwards(question.ask)) for log in streams)
        notes += _losses(question, node, pid)
    else:
        output = _read(question, Log(node, name).backwards(question.ask)) if chosen else Excerpt()
    if chosen:
        choices.setdefault(chosen, _label(node, name, worker))
    notes += [output.note, errors.note, worker.ending.partition("\n")[0] if worker else ""]
    return {
        "choices": choices,
        "chosen": chosen,
        "text": output.text,
        "errors": errors.text,
        "has_more": output.has_more or errors.has_more,
        "note": " ".join(dict.fromkeys(filter(None, notes))),
    }


def _choices(question: Question, workers: dict[tuple[str, int], Process]) -> dict[str, str]:
    """The filter leaves the logs of the chosen processes, and of those that ran a chosen call."""
    snapshot, selection = question.snapshot, question.selection
    calls = selection.calls((*snapshot.ended, *snapshot.unfinished)) if selection else ()
    involved = {id.hex() for id in {record.worker for record in calls}}
    choices: dict[str, str] = {}
    for log in live.logs(question.ask):
        node, name = log["node_id"], log["name"]
        worker = workers.get((node, pid_of(name) or 0))
        label = _label(node, name, worker)
        is_chosen = worker and (worker.id in involved or selection.has_process(worker.id))
        if log["size"] and len(choices) < _MOST_CHOICES and (is_chosen or selection.matches(label)):
            choices[f"{node}/{name}"] = label
    for job in jobs.chosen(question)[-_MOST_CHOICES:]:
        if id := job["submission_id"]:
            choices[jobs.LOG_PREFIX + id] = f"job {id}"
    return choices


def _label(node: str, name: str, worker: Process | None) -> str:
    if f"{node}/" == jobs.LOG_PREFIX:
        return f"job {name}"
    if worker is None:
        return f"{name} on {short(node)}"
    stream = "stderr" if name.endswith(".err") else "stdout"
    return f"{worker.title} on {short(node)}: {stream}" + " (ended)" * bool(worker.ending)


def _choose(question: Question, choices: dict[str, str]) -> str:
    """A link names a worker's stdout, though the worker may have written only to stderr."""
    if not (wanted := question.parameters.get("log", "")):
        return next(iter(choices), "")
    other = wanted.removesuffix(".out") + ".err"
    return other if wanted not in choices and other in choices else wanted


def _losses(question: Question, node: str, pid: int) -> Iterator[str]:
    for is_stderr in (False, True):
        with suppress(FileNotFoundError):
            if Log(node, stream_name(pid, is_stderr=is_stderr)).read(question.ask, None).start:
                yield "Its worker's earliest output is no longer held, so lines may be missing."


def _read(question: Question, pieces: Iterator[LogPiece]) -> Excerpt:
    search, most = question.parameters.get("search", ""), question.number("lines", _FIRST_LINES)
    try:
        return excerpt(pieces, search, most)
    except FileNotFoundError:  # A worker has a log only once it has printed.
        return Excerpt()
    except ConnectionError as error:
        return Excerpt(note=str(error))


def excerpt(pieces: Iterable[LogPiece], search: str, most: int) -> Excerpt:
    """The pieces go from the end of the log to its start."""
    found: list[str] = []  # The last comes first.
    wanted, broken, size, note = search.casefold(), b"", 0, ""
    for piece in pieces:
        data, size = piece.data + broken, size + len(piece.data)
        is_first = piece.end - len(piece.data) == piece.start
        # The first line of a piece may have begun in the one before.
        cut = 0 if is_first else data.find(b"\n") + 1 or len(data)
        broken, text = data[:cut], without_colours(data[cut:].decode(errors="backslashreplace"))
        lines = text.removesuffix("\n").split("\n") if text else []
        found += [line for line in reversed(lines) if wanted in line.casefold()]
        if len(found) > most:
            note = f"These are the last {most:,} lines{' that match' if search else ''}."
            break
        if is_first and piece.start:
            note = f"The first {byte_size(piece.start)} of this log are no longer held."
        elif not is_first and size >= _MOST_BYTES:
            note = f"This covers the last {byte_size(size)}. `localray logs --tail=-1` prints all."
            break
    return Excerpt("".join(f"{line}\n" for line in reversed(found[:most])), len(found) > most, note)
