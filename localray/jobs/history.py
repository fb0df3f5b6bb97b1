"""The jobs and logs of this user's heads on this host, in SQLite. See docs/reference/formats.md.

Several job servers may have the file open. Each sees its own jobs, and those of servers that have
ended. A server locks one byte of a side file for as long as it lives, and the kernel drops that
lock however it ends. So whoever finds the byte free may record that its jobs have failed.
"""

from __future__ import annotations

import fcntl
import os
import socket
import sqlite3
import time
from typing import NamedTuple

import msgspec

from localray.job_submission.models import JobDetails, JobErrorType, JobStatus

VARIABLE = "LOCALRAY_JOB_HISTORY"
VERSION = 1
LOG_LIMIT = 64 * 2**20  # Of one job. Its earlier output is dropped.

_SIZE_LIMIT = 2**30  # Of the records and logs of all jobs that have ended.
_BUSY_TIMEOUT = 30
_SCHEMA = (
    "CREATE TABLE servers (number INTEGER PRIMARY KEY AUTOINCREMENT, address TEXT NOT NULL)",
    """CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        server INTEGER NOT NULL,
        submission_id TEXT NOT NULL,
        job_id TEXT,
        end_time INTEGER,
        log_size INTEGER NOT NULL DEFAULT 0,
        details TEXT NOT NULL
    )""",
    "CREATE INDEX jobs_by_submission_id ON jobs (submission_id)",
    "CREATE INDEX jobs_by_job_id ON jobs (job_id)",
    """CREATE TABLE logs (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        stop INTEGER NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (job, stop)
    )""",
    f"PRAGMA user_version = {VERSION}",
)
_IS_VISIBLE = "server NOT IN (SELECT number FROM servers WHERE number != :server)"


class Entry(NamedTuple):
    number: int
    is_own: bool  # False for a job of an earlier job server.
    log_size: int
    details: JobDetails


def usual_path() -> str:
    """Hosts may share a home directory, but SQLite's write-ahead log works within one only."""
    return os.path.expanduser(f"~/.localray/jobs/{socket.gethostname()}.sqlite")


def milliseconds() -> int:
    return int(time.time() * 1000)


class History:
    """Only one thread at a time may use it. Any method may raise `sqlite3.Error`."""

    def __init__(self, path: str, address: str) -> None:
        self.path = path
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))  # SQLite would let others read it.
        self._locks = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._db = sqlite3.connect(path, timeout=_BUSY_TIMEOUT, check_same_thread=False)
        try:
            self._server = self._register(address)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()
        os.close(self._locks)

    def add(self, details: JobDetails) -> int:
        with self._db:
            cursor = self._db.execute(
                "INSERT INTO jobs (server, submission_id, details) VALUES (?, ?, ?)",
                (self._server, details.submission_id, details.model_dump_json()),
            )
        assert cursor.lastrowid
        return cursor.lastrowid

    def update(self, number: int, details: JobDetails) -> None:
        with self._db:
            self._update(number, details)

    def find(self, id: str) -> Entry | None:
        """Of the jobs with this submission id, our own or the newest. A job id means our own."""
        found = self._select("submission_id = :id", id=id) or self._select(
            "job_id = :id AND server = :server", id=id
        )
        return max(found, key=lambda entry: (entry.is_own, entry.number), default=None)

    def entries(self, *, only_own: bool) -> list[Entry]:
        return self._select("server = :server" if only_own else "TRUE")

    def delete(self, entry: Entry) -> None:
        """Ended jobs with the same id go too, or one of them would take its place."""
        with self._db:
            self._db.execute(
                "DELETE FROM jobs WHERE number = :it OR "
                f"submission_id = :id AND end_time IS NOT NULL AND {_IS_VISIBLE}",
                {"id": entry.details.submission_id, "it": entry.number, "server": self._server},
            )

    def append_log(self, number: int, start: int, data: bytes) -> None:
        stop = start + len(data)
        with self._db:
            self._db.execute("INSERT INTO logs VALUES (?, ?, ?)", (number, stop, data))
            self._db.execute("UPDATE jobs SET log_size = ? WHERE number = ?", (stop, number))
            self._db.execute(
                "DELETE FROM logs WHERE job = ? AND stop <= ?", (number, stop - LOG_LIMIT)
            )

    def read_log(self, number: int, offset: int, enough: int) -> tuple[bytes, int]:
        """What is kept from `offset` on, and the offset after it."""
        rows = self._db.execute(
            "SELECT stop, data FROM logs WHERE job = ? AND stop > ? ORDER BY stop", (number, offset)
        )
        found = bytearray()
        for stop, data in rows:
            found += data[offset - stop :]
            offset = stop
            if len(found) >= enough:
                break
        rows.close()
        return bytes(found), offset

    def expire(self, days: float, count: int) -> None:
        """Delete the ended jobs that are too old, or past the count or the size."""
        with self._db:
            self._db.execute(
                f"""DELETE FROM jobs WHERE number IN (
                    SELECT number FROM (
                        SELECT number, end_time, row_number() OVER newest AS place,
                            sum(min(log_size, {LOG_LIMIT}) + length(details)) OVER newest AS size
                        FROM jobs WHERE end_time IS NOT NULL AND {_IS_VISIBLE}
                        WINDOW newest AS (ORDER BY end_time DESC, number DESC)
                    ) WHERE end_time < :oldest OR place > :count OR size > {_SIZE_LIMIT}
                )""",
                {
                    "server": self._server,
                    "oldest": milliseconds() - days * 86_400_000,
                    "count": count,
                },
            )

    def recover(self) -> None:
        """Settle the jobs of the servers that had no chance to do so."""
        others = "SELECT number FROM servers WHERE number != ?"
        for (server,) in self._db.execute(others, (self._server,)).fetchall():
            try:
                fcntl.lockf(self._locks, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, server)
            except (BlockingIOError, PermissionError):
                continue  # That server still holds its lock, so it is alive.
            self._retire(server, "The head, or its job server, died")

    def retire(self, cause: str) -> None:
        """This server is ending, and `cause` starts a sentence that says why."""
        self._retire(self._server, cause)

    def _register(self, address: str) -> int:
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, 0)  # Servers open the file one at a time.
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise sqlite3.DatabaseError(
                f"a newer localray wrote it, in version {version} of the format, and this one "
                f"reads up to version {VERSION}"
            )
        if not version and self._db.execute("SELECT 1 FROM sqlite_master").fetchall():
            raise sqlite3.DatabaseError("it is the database of another program")
        # A commit then survives the death of any process, without waiting for the disk.
        for pragma in ("auto_vacuum = FULL", "journal_mode = WAL", "synchronous = NORMAL"):
            self._db.execute(f"PRAGMA {pragma}")
        self._db.execute("PRAGMA foreign_keys = ON")
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for statement in () if version else _SCHEMA:
                self._db.execute(statement)
            row = self._db.execute("INSERT INTO servers (address) VALUES (?)", (address,))
            assert row.lastrowid
            # The lock comes before the commit, or another server could take this one for dead.
            fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, row.lastrowid)
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, 0)
        return row.lastrowid

    def _retire(self, server: int, cause: str) -> None:
        unfinished = "SELECT number, details FROM jobs WHERE server = ? AND end_time IS NULL"
        with self._db:
            self._db.execute("DELETE FROM servers WHERE number = ?", (server,))
            for number, text in self._db.execute(unfinished, (server,)).fetchall():
                details = msgspec.json.decode(text, type=JobDetails)
                details.message = f"{cause} while the job was {details.status.lower()}."
                details.status, details.end_time = JobStatus.FAILED, milliseconds()
                details.error_type = JobErrorType.JOB_SUPERVISOR_ACTOR_DIED.value
                self._update(number, details)

    def _update(self, number: int, details: JobDetails) -> None:
        self._db.execute(
            "UPDATE jobs SET job_id = ?, end_time = ?, details = ? WHERE number = ?",
            (details.job_id, details.end_time, details.model_dump_json(), number),
        )

    def _select(self, condition: str, **values: str) -> list[Entry]:
        rows = self._db.execute(
            f"SELECT number, server, log_size, details FROM jobs "
            f"WHERE {condition} AND {_IS_VISIBLE} ORDER BY number",
            {**values, "server": self._server},
        )
        return [
            Entry(number, server == self._server, size, msgspec.json.decode(text, type=JobDetails))
            for number, server, size, text in rows
        ]
