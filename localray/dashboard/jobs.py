"""The jobs: drivers that connected by themselves, and those that were submitted."""

import time
from collections.abc import Iterator
from http import HTTPStatus

import msgspec

from localray.dashboard.view import (
    Cells,
    FilterLink,
    LogLink,
    Moment,
    Question,
    State,
    Table,
    duration,
    fold,
)
from localray.job_submission import channels, requests
from localray.protocol.messages import JobCall, LogPiece
from localray.util.state.query import Row
from localray.util.state.source import Ask

LOG_PREFIX = "job/"  # Before a submission id, it makes the key of a log.

_FIRST_ROWS = 5
_WINDOW = 2**19  # Bytes of a log that are read at a time. The job server gives at least so many.
_RANKS = {"RUNNING": 0, "PENDING": 1}


def chosen(question: Question) -> list[Row]:
    selection = question.selection

    def is_chosen(job: Row) -> bool:
        texts = job["submission_id"], job["status"], job["entrypoint"], job["message"]
        return selection.has_job(job["job_id"]) or selection.matches(*texts)

    return list(filter(is_chosen, question.sources.jobs.get(question.ask)))


def view(question: Question) -> dict[str, Table]:
    jobs = chosen(question)
    # The queue is shown in its order, and the others from the latest back.
    waiting = [job for job in jobs if job["status"] == "PENDING"]
    others = [job for job in reversed(jobs) if job["status"] != "PENDING"]
    ranked = sorted((*waiting, *others), key=lambda job: _RANKS.get(job["status"], 2))
    return {"jobs": question.table("jobs", ranked, _row, _FIRST_ROWS)}


def _row(job: Row) -> tuple[str, Cells]:
    name = job["submission_id"] or job["job_id"]
    # Control cannot see the exit status of a driver that it did not start.
    has_left = not job["submission_id"] and job["status"] == "SUCCEEDED"
    start, end = job["start_time"], job["end_time"] or 1000 * time.time()
    return name, {
        "Job": FilterLink(name, job["job_id"]) if job["job_id"] else name,
        "State": State("ENDED" if has_left else job["status"]),
        "Command": fold(job["entrypoint"]),
        "Driver": str((job["driver_info"] or {}).get("pid", "")),
        "Started": Moment(start / 1000) if start else "",
        "Time": duration(max(0, end - start) / 1000) if start else "",
        "Message": fold(job["message"] or ""),
        "Log": [LogLink("Log", LOG_PREFIX + name)] if job["submission_id"] else "",
    }


def log_backwards(ask: Ask, submission_id: str) -> Iterator[LogPiece]:
    """A submitted job's output, from the last piece to the first."""

    def read(offset: int) -> requests.LogPiece:
        path = f"{channels.job_path(submission_id)}/output?offset={offset}"
        answer = ask(JobCall("GET", path, may_start=False))
        if answer is None or answer.status != HTTPStatus.OK:
            raise FileNotFoundError(submission_id)
        return msgspec.json.decode(answer.body, type=requests.LogPiece)

    first = read(0)  # It says where the log starts and ends.
    start, end = first.end - len(first.data), first.size
    while end > first.end:
        piece = read(offset := max(first.end, end - _WINDOW))
        if piece.end - len(piece.data) != offset:  # That part has been dropped meanwhile.
            return
        yield LogPiece(piece.data[: end - offset], end, start)
        end = offset
    yield LogPiece(first.data, first.end, start)
