"""What outlives a head, and for how long."""

import os
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

import localray as ray
from localray.job_submission import JobDetails, JobStatus, JobSubmissionClient, JobType
from localray.jobs import history
from localray.jobs.history import History
from tests.jobs.support import job_server, run, start_sleeper, started_head, wait_for_lines
from tests.support import is_running, wait_for_exit

FIXTURE = Path(__file__).parent / "history-v1.sqlite"
DAY = 86_400_000


def submissions(client):
    return {job.submission_id: job for job in client.list_jobs() if job.submission_id}


def test_jobs_outlive_their_head_however_it_ends(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("LOCALRAY_JOB_HISTORY")
    with started_head('--system-config={"max_running_jobs": 1}') as head:
        assert not list(tmp_path.iterdir()), "a head that takes no jobs writes nothing"
        client = JobSubmissionClient("auto")
        done, _ = run(client, "echo kept", submission_id="done")
        id = client.submit_job(entrypoint="setsid sleep 1000 & echo $! $$; wait", job_id="running")
        pids = wait_for_lines(client, id)[0].split()
        client.submit_job(entrypoint="true", submission_id="queued")
        server = job_server(head.address)

        server.parent().kill()

        for pid in (*pids, server.pid):
            wait_for_exit(int(pid))
    with started_head() as head:
        client = JobSubmissionClient(head.address)
        start_sleeper(client, submission_id="crashed")
        (server := job_server(head.address)).kill()
        wait_for_exit(server.pid)
        _, pid = start_sleeper(JobSubmissionClient(head.url), submission_id="stopped")
    assert not is_running(pid)

    with started_head():
        client = JobSubmissionClient()
        jobs = submissions(client)
        assert jobs.pop("done") == done and client.get_job_logs("done") == "kept\n"
        assert {job.status for job in jobs.values()} == {JobStatus.FAILED}
        assert {id: job.message for id, job in jobs.items()} == {
            "running": "The head died while the job was running.",
            "queued": "The head died while the job was pending.",
            "crashed": "The head, or its job server, died while the job was running.",
            "stopped": "The cluster was stopped while the job was running.",
        }
        assert run(client, "echo anew", submission_id="done")[1] == "anew\n"
    (file,) = tmp_path.glob(".localray/jobs/*.sqlite")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_two_heads_that_share_the_file_leave_each_others_jobs_alone(client):
    id, _ = start_sleeper(client, submission_id="same")
    with started_head() as head:
        other = JobSubmissionClient(head.address)
        assert other.list_jobs() == []
        assert run(other, "echo other", submission_id=id)[1] == "other\n"
        assert client.get_job_status(id) == JobStatus.RUNNING

    assert client.get_job_status(id) == JobStatus.RUNNING
    assert client.stop_job(id)


def test_a_file_of_version_1_opens_and_one_that_cannot_is_left_as_it_is():
    path = Path(os.environ["LOCALRAY_JOB_HISTORY"])
    ray.init("local", num_cpus=1, _system_config={"job_history_days": 1e6})
    path.write_text("Not a database. " * 100)
    with pytest.raises(RuntimeError, match=f"{path} cannot be used: file is not a database"):
        JobSubmissionClient()
    assert path.read_text() == "Not a database. " * 100
    path.unlink()
    with closing(sqlite3.connect(path)) as newer:
        newer.execute(f"PRAGMA user_version = {history.VERSION + 1}")
    with pytest.raises(RuntimeError, match="a newer localray wrote it"):
        JobSubmissionClient()

    shutil.copy(FIXTURE, path)

    client = JobSubmissionClient()
    jobs = submissions(client)
    assert {id: (job.status, job.driver_exit_code, job.attempts) for id, job in jobs.items()} == {
        "greeting": (JobStatus.SUCCEEDED, 0, 1),
        "retried": (JobStatus.FAILED, 3, 2),
        "interrupted": (JobStatus.FAILED, None, 1),
    }
    assert jobs["greeting"].metadata == {"owner": "data"}
    assert client.get_job_logs("greeting") == "héllo ***\n"
    assert client.get_job_logs("interrupted") == "started\n"


@pytest.fixture
def records(tmp_path):
    with closing(History(str(tmp_path / "jobs.sqlite"), "head")) as opened:
        yield opened


def add(records, id, days_ago=None):
    details = JobDetails(type=JobType.SUBMISSION, submission_id=id, status="PENDING", entrypoint="")
    number = records.add(details)
    if days_ago is not None:
        details.status, details.end_time = "SUCCEEDED", history.milliseconds() - days_ago * DAY
        records.update(number, details)
    return number


def test_ended_jobs_expire_by_age_count_and_size_with_their_logs(records, monkeypatch):
    def kept(days, count):
        records.expire(days, count)
        return [entry.details.submission_id for entry in records.entries(only_own=False)]

    add(records, "unfinished")
    for days_ago in (9, 3, 2, 1):
        records.append_log(add(records, f"{days_ago} days", days_ago), 0, b"x" * 2**20)

    assert kept(days=5, count=10) == ["unfinished", "3 days", "2 days", "1 days"]
    assert kept(days=5, count=2) == ["unfinished", "2 days", "1 days"]
    monkeypatch.setattr(history, "_SIZE_LIMIT", 1.5 * 2**20)
    assert kept(days=5, count=2) == ["unfinished", "1 days"]
    records._db.execute("PRAGMA wal_checkpoint")
    assert os.path.getsize(records.path) < 1.5 * 2**20


def test_a_long_log_keeps_its_end_and_is_read_from_any_offset(records, monkeypatch):
    monkeypatch.setattr(history, "LOG_LIMIT", 8)
    number = add(records, "chatty")
    for start, piece in ((0, b"abcd"), (4, b"efgh"), (8, b"ijkl")):
        records.append_log(number, start, piece)

    assert records.read_log(number, 0, enough=100) == (b"efghijkl", 12)
    assert records.read_log(number, 6, enough=1) == (b"gh", 8)
    assert records.read_log(number, 12, enough=100) == (b"", 12)
