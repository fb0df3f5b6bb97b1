"""The jobs: drivers that connected by themselves, and those that were submitted."""

import time

from localray.dashboard.view import (
    Cells,
    FilterLink,
    Moment,
    Question,
    State,
    Table,
    duration,
    fold,
)
from localray.util.state import tables
from localray.util.state.query import Row

_FIRST_ROWS = 5
_RANKS = {"RUNNING": 0, "PENDING": 1}


def view(question: Question) -> dict[str, Table]:
    selection = question.selection

    def is_chosen(job: Row) -> bool:
        texts = job["submission_id"], job["status"], job["entrypoint"], job.get("message")
        return selection.has_job(job["job_id"]) or selection.matches(*texts)

    jobs = list(filter(is_chosen, tables.jobs(question.ask)))
    # The queue is shown in its order, and the others from the latest back.
    waiting = [job for job in jobs if job["status"] == "PENDING"]
    others = [job for job in reversed(jobs) if job["status"] != "PENDING"]
    ranked = sorted((*waiting, *others), key=lambda job: _RANKS.get(job["status"], 2))
    return {"jobs": question.table("jobs", ranked, _row, _FIRST_ROWS)}


def _row(job: Row) -> tuple[str, Cells]:
    name = job["submission_id"] or job["job_id"]
    # Control cannot see the exit status of a driver that it did not start.
    has_left = not job["submission_id"] and job["status"] != "RUNNING"
    start, end = job.get("start_time"), job.get("end_time") or 1000 * time.time()
    return name, {
        "Job": FilterLink(name, job["job_id"]) if job["job_id"] else name,
        "State": State("ENDED" if has_left else job["status"]),
        "Command": fold(job["entrypoint"]),
        "Driver": str((job["driver_info"] or {}).get("pid", "")),
        "Started": Moment(start / 1000) if start else "",
        "Time": duration(max(0, end - start) / 1000) if start else "",
        "Message": fold(job.get("message") or ""),
    }
