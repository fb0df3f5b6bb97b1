"""The life of each submitted job: its turn, its attempts, its log and its record.

Each request and each attempt has a thread. One lock guards the queue, the history and the jobs,
and nobody waits for the cluster while holding it.
"""

from __future__ import annotations

import os
import secrets
import sqlite3
import sys
import threading
import traceback
from dataclasses import replace
from typing import Any

from localray.client.client import Client
from localray.core import resources, shortages
from localray.core.clock import now
from localray.core.masking import Masker
from localray.core.text import printable
from localray.job_submission.channels import RequestError
from localray.job_submission.models import DriverInfo, JobDetails, JobErrorType, JobStatus, JobType
from localray.job_submission.requests import LogPiece, Submission
from localray.jobs.attempt import STOPPED, Attempt, Job, Outcome, kill_marked
from localray.jobs.history import Entry, History, milliseconds
from localray.jobs.packages import Packages
from localray.jobs.queue import JobQueue
from localray.protocol.messages import Inspect, JobsUnfinished, RecordEvent, Severity, StopDriver
from localray.protocol.specs import JOB_SERVER
from localray.shipping import env_fields, runtime_env

_MOST_UNFINISHED = 20_000
_MOST_NONCES = 10_000
_LONGEST_RETRY_DELAY = 300.0  # Seconds, unless the first delay is longer.
_EXPIRY_INTERVAL = 60.0
_LOG_PIECE = 2**20
_PENDING = "Job has not started yet."

Driver = dict[str, Any]  # A row of control's.


class Manager:
    def __init__(self, client: Client, history: History, packages: Packages) -> None:
        self._client = client
        self._config = client.context.config
        self._history = history
        self._packages = packages
        self._lock = threading.RLock()
        self._news = threading.Condition(self._lock)  # A log has grown, or a job has ended.
        self._alarm = threading.Condition(self._lock)  # There is a new time for a retry.
        self._queue = JobQueue(self._config.max_running_jobs or _MOST_UNFINISHED)
        # The unfinished jobs, and those whose end could not be written. These outrank the history.
        self._jobs: dict[int, Job] = {}
        self._nonces: dict[str, str] = {}  # The submission id for each, oldest first.
        self._tidy()

    # Requests

    def submit(self, submission: Submission) -> str:
        submission.check()
        id = submission.submission_id or submission.job_id or f"raysubmit_{secrets.token_hex(8)}"
        given = runtime_env.parse(runtime_env.inherit(runtime_env.EMPTY, submission.runtime_env))
        given.pop("excludes", None)
        masker = Masker((submission.secrets or {}).values())
        details = JobDetails(
            type=JobType.SUBMISSION,
            submission_id=id,
            status=JobStatus.PENDING,
            entrypoint=masker.data(submission.entrypoint),
            message=_PENDING,
            start_time=milliseconds(),
            metadata=masker.data(submission.metadata or {}),
            runtime_env=masker.data(_without_passwords(given)),
        )
        with self._lock:
            if earlier := self._nonces.get(submission.nonce):
                return earlier
            self._check_room_for(id)
            env, packages = self._packages.pin(given)
            try:
                number = self._history.add(details)
            except BaseException:
                self._packages.unpin(packages)
                raise
            mark = os.urandom(16).hex()
            self._jobs[number] = Job(number, mark, submission, env, packages, masker, details)
            if submission.nonce:
                self._nonces[submission.nonce] = id
            if len(self._nonces) > _MOST_NONCES:
                del self._nonces[next(iter(self._nonces))]
            self._record(details, "INFO", f"was submitted: {details.entrypoint}")
            self._queue.add(number, submission.needs())
            self._report_count()
            self._advance()
        return id

    def describe(self, id: str) -> JobDetails:
        entry = self._find(id)
        if isinstance(entry, Entry) and entry.details.status is JobStatus.RUNNING:
            self._drivers()
            entry = self._find(id)
        return entry.details if isinstance(entry, Entry) else entry

    def describe_all(self, *, only_own: bool) -> list[JobDetails]:
        """Without `only_own`, those from before a restart of the head come too."""
        drivers = self._drivers()
        with self._lock:
            if not only_own:
                self._tidy()
            entries = list(map(self._current, self._history.entries(only_own=only_own)))
        return [*(entry.details for entry in entries), *map(_of_driver, drivers)]

    def stop(self, id: str) -> bool:
        entry = self._find(id)
        if isinstance(entry, JobDetails):
            return self._client.control.ask(StopDriver(bytes.fromhex(id)))
        with self._lock:
            job = self._jobs.get(entry.number)
            if job is None or job.details.status.is_terminal():
                return False
            if job.number not in self._queue.active:
                self._finish(job, STOPPED)
                self._advance()
            elif not job.stop_request.done():
                job.stop_request.set_result(None)
        return True

    def delete(self, id: str) -> None:
        entry = self._find_submission(id, "be deleted")
        if not entry.details.status.is_terminal():
            raise ValueError(
                f"Attempted to delete job {id!r}, but it is in a non-terminal state "
                f"{entry.details.status}. Stop it first."
            )
        with self._lock:
            self._history.delete(entry)
            self._jobs.pop(entry.number, None)

    def read_log(self, id: str, offset: int, wait: float) -> LogPiece:
        entry = self._find_submission(id, "be asked for its log")
        with self._lock:
            if job := self._jobs.get(entry.number):
                details = job.details
                self._news.wait_for(lambda: job.log_size > offset or details.end_time, wait)
                size, has_ended = job.log_size, details.status.is_terminal()
            else:  # It may have ended since it was found.
                size, has_ended = (self._history.find(id) or entry).log_size, True
            data, end = self._history.read_log(entry.number, offset, _LOG_PIECE)
        return LogPiece(data, end, size, has_ended and (end >= size or not data))

    # The server's own calls

    def keep_time(self) -> None:
        """Start the retries, and expire what is old. It never returns."""
        expiry = now() + _EXPIRY_INTERVAL
        with self._lock:
            while True:
                self._alarm.wait(min(self._queue.next_retry() or expiry, expiry) - now())
                self._advance()
                if now() >= expiry:
                    self._tidy()
                    expiry = now() + _EXPIRY_INTERVAL

    def abandon(self, cause: str) -> None:
        """Record that every unfinished job has failed. The lock stays taken, so exit afterwards."""
        self._lock.acquire()
        try:
            self._history.retire(cause)
            self._history.close()
        finally:
            if marks := {self._jobs[number].mark for number in self._queue.active}:
                kill_marked(marks)

    # What an attempt reports

    def on_booked(self, job: Job) -> None:
        with self._lock:
            job.details.message = f"{_PENDING} Its runtime environment is being set up."
            self._queue.on_booked(job.number)
            self._advance()

    def on_started(self, job: Job, node_id: str) -> None:
        with self._lock:
            details = job.details
            details.status, details.message = JobStatus.RUNNING, "Job is currently running."
            details.driver_node_id = node_id
            self._record(details, "INFO", "has started.")
            self._save(job)

    def on_output(self, job: Job, output: bytes) -> None:
        with self._lock:
            try:
                self._history.append_log(job.number, job.log_size, output)
            except sqlite3.Error as error:  # The job itself may not need that disk.
                job.log_trouble = f"\nA part of its log could not be written: {error}."
            else:
                job.log_size += len(output)
                self._news.notify_all()

    # Attempts

    def _advance(self) -> None:
        while taken := self._queue.take(now()):
            for job in map(self._jobs.__getitem__, taken):
                needs = resources.describe(resources.to_fixed(job.submission.needs()))
                job.details.message = f"{_PENDING} It waits for {needs} to be free on one node."
                job.details.attempts += 1
                try:
                    threading.Thread(target=self._run, args=(job,), daemon=True).start()
                except RuntimeError as error:
                    self._on_outcome(job, _unforeseen(error))

    def _run(self, job: Job) -> None:
        try:
            outcome = Attempt(job, self._client, self._packages, self).run()
        except Exception as error:
            if self._client.control.failure:
                return  # The cluster has ended, and the server records that as it exits.
            traceback.print_exc()
            outcome = _unforeseen(error)
        if not self._client.control.failure:
            self._drivers()
            with self._lock:
                self._on_outcome(job, outcome)
                self._advance()

    def _on_outcome(self, job: Job, outcome: Outcome) -> None:
        submission, details = job.submission, job.details
        outcome = outcome._replace(message=job.masker.data(outcome.message))
        has_failed = outcome.status is JobStatus.FAILED
        if has_failed and job.stop_request.done():
            self._finish(job, STOPPED)
            return
        if has_failed and outcome.exit_code is None:  # Its log would not say why.
            self.on_output(job, f"{outcome.message}\n".encode())
        job.drained_attempts += outcome.was_drained and submission.max_retries > 0
        allowed = submission.max_retries + job.drained_attempts + 1
        if has_failed and details.attempts < allowed:
            doubled = submission.retry_delay * 2 ** min(details.attempts - 1, 30)
            delay = max(submission.retry_delay, min(doubled, _LONGEST_RETRY_DELAY))
            notice = (
                f"Attempt {details.attempts} of {allowed} has failed. The next "
                f"starts in {delay:g} s."
            )
            self.on_output(job, f"(localray) {notice}\n".encode())
            details.status, details.message = JobStatus.PENDING, f"{notice} {outcome.message}"
            self._save(job)
            self._record(details, "WARNING", f"will be retried. {details.message}")
            self._queue.rest(job.number, now() + delay)
            self._alarm.notify()
        else:
            self._finish(job, outcome)

    def _finish(self, job: Job, outcome: Outcome) -> None:
        details = job.details
        details.status, details.message = outcome.status, outcome.message + job.log_trouble
        details.error_type = outcome.error_type.value if outcome.error_type else None
        details.driver_exit_code, details.end_time = outcome.exit_code, milliseconds()
        severity: Severity = "ERROR" if outcome.status is JobStatus.FAILED else "INFO"
        self._record(details, severity, f"has ended as {outcome.status}. {details.message}")
        self._queue.remove(job.number)
        self._report_count()
        self._packages.unpin(job.packages)
        if self._save(job):
            del self._jobs[job.number]
        self._news.notify_all()

    # Records

    def _record(self, details: JobDetails, severity: Severity, what: str) -> None:
        """Add to the cluster's event log."""
        ids = {
            "submission_id": details.submission_id,
            "job_id": details.job_id,
            "node_id": details.driver_node_id,
        }
        facts = {name: printable(id) for name, id in ids.items() if id}
        text = printable(f"Job {details.submission_id} {what}")
        event = RecordEvent("JOB", severity, text, facts)
        self._client.reactor.call_soon(self._client.control.send, event)

    def _report_count(self) -> None:
        count = JobsUnfinished(len(self._queue))
        self._client.reactor.call_soon(self._client.control.send, count)

    def _check_room_for(self, id: str) -> None:
        same = self._history.find(id)
        if same and same.is_own and same.details.submission_id == id:
            raise ValueError(
                f"Job with submission_id {id} already exists. Choose another, or delete that job."
            )
        if len(self._jobs) >= _MOST_UNFINISHED:
            raise RequestError(
                429, f"{_MOST_UNFINISHED:,} jobs are unfinished already. Wait, or stop some."
            )

    def _find(self, id: str) -> Entry | JobDetails:
        """The details are those of a driver that was not submitted."""
        with self._lock:
            if entry := self._history.find(id):
                return self._current(entry)
        drivers = self._drivers()
        with self._lock:
            if entry := self._history.find(id):  # Its driver has only now become known.
                return self._current(entry)
        for driver in drivers:
            if driver["job_id"] == id:
                return _of_driver(driver)
        raise RequestError(404, f"Job {id} does not exist.")

    def _find_submission(self, id: str, action: str) -> Entry:
        if isinstance(entry := self._find(id), JobDetails):
            raise ValueError(f"Job {id} is a driver that was not submitted, so it cannot {action}.")
        return entry

    def _current(self, entry: Entry) -> Entry:
        if not (job := self._jobs.get(entry.number)):
            return entry
        details = replace(job.details)
        if self._queue.is_in_line(job.number):
            details.message = f"{_PENDING} " + (
                f"It is in the queue, since max_running_jobs is {self._queue.limit}."
                if self._queue.is_full()
                else "It is in the queue, behind a job that waits for the same resources."
            )
        return entry._replace(details=details)

    def _drivers(self) -> list[Driver]:
        """Those that were not submitted. Each running job learns of its driver on the way."""
        rows = self._client.control.ask(Inspect("jobs"))
        with self._lock:
            marks = {row["submission"]: row for row in rows if row["submission"]}
            for job in map(self._jobs.__getitem__, self._queue.active):
                if (row := marks.get(job.mark)) and job.details.job_id != row["job_id"]:
                    job.details.job_id, job.details.driver_info = row["job_id"], _driver_info(row)
                    self._save(job)
        return [row for row in rows if row["namespace"] != JOB_SERVER and not row["submission"]]

    def _save(self, job: Job) -> bool:
        try:
            self._history.update(job.number, job.details)
        except sqlite3.Error as error:
            print(f"Cannot write to {self._history.path}: {error}.", file=sys.stderr)
            return False
        return True

    def _tidy(self) -> None:
        self._packages.expire()
        try:
            self._history.recover()
            self._history.expire(self._config.job_history_days, self._config.job_history_count)
        except sqlite3.Error as error:
            print(f"Cannot write to {self._history.path}: {error}.", file=sys.stderr)


def _unforeseen(error: Exception) -> Outcome:
    message = f"The job server could not run it: {shortages.explain(error)}."
    return Outcome(JobStatus.FAILED, message, JobErrorType.JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE)


def _without_passwords(env: dict[str, Any]) -> dict[str, Any]:
    shown = dict(env)
    if "working_dir" in env:
        shown["working_dir"] = env_fields.without_secrets(env["working_dir"])
    if "py_modules" in env:
        shown["py_modules"] = list(map(env_fields.without_secrets, env["py_modules"]))
    return shown


def _driver_info(row: Driver) -> DriverInfo:
    return DriverInfo(id=row["job_id"], node_ip_address=row["ip"], pid=str(row["pid"]))


def _of_driver(row: Driver) -> JobDetails:
    return JobDetails(
        type=JobType.DRIVER,
        job_id=row["job_id"],
        driver_info=_driver_info(row),
        status=JobStatus(row["status"]),
        entrypoint=row["entrypoint"],
        start_time=row["start_time"],
        end_time=row["end_time"],
        metadata={},
        runtime_env=_without_passwords(runtime_env.parse(row["runtime_env"])),
    )
