"""`localray job`."""

import json
import signal
import subprocess

import pytest

from localray.job_submission import JobStatus
from tests.cli.test_cli import LOCALRAY
from tests.commands import as_json, run
from tests.environments import write
from tests.jobs.support import wait_for_lines
from tests.support import PATIENCE, is_running


def exit_status(*arguments):
    with pytest.raises(SystemExit) as exit:
        run("job", "submit", *arguments)
    return exit.value.code


def test_a_job_from_its_submission_to_its_deletion(client, tmp_path, monkeypatch):
    pytest.importorskip("yaml")
    monkeypatch.setenv("KEY", "hunter2")
    write(tmp_path / "project", {"show": 'printf "%s|" "$@" "$A" "$KEY"'})
    (tmp_path / "env.yaml").write_bytes('env_vars:\r\n  A: "1"\r\n'.encode("utf-8-sig"))

    printed = run(
        *("job", "submit", "--submission-id=one", "--secret=KEY", "--entrypoint-num-cpus=0.5"),
        *(f"--working-dir={tmp_path}/project", f"--runtime-env={tmp_path}/env.yaml"),
        *('--metadata-json={"by": "me"}', "--log-style=record", "sh", "show", "a b;", "--no-wait"),
    )

    log = "a b;|--no-wait|1|***|"
    assert printed == f"Job 'one' submitted successfully\n{log}\nJob 'one' succeeded\n"
    assert run("job", "logs", "one") == run("job", "logs", "-f", "one") == log
    assert run("logs", "job", "--id=one") == run("logs", "job", "one") == log
    assert run("job", "status", "one").startswith("Job 'one' succeeded\n")
    assert as_json("job", "status", "one")["metadata"] == {"by": "me"}
    assert [job["submission_id"] for job in as_json("job", "list")] == ["one", None]
    assert run("job", "list").splitlines()[1].split()[:3] == ["one", "-", "SUCCEEDED"]
    assert "deleted" in run("job", "delete", "one")
    assert run("job", "status", "one", status=1) == "Job one does not exist.\n"


def test_the_exit_status_is_the_jobs(client):
    assert exit_status("--", "true && exit 42") == 42
    assert exit_status("kill -9 $$") == 128 + signal.SIGKILL
    assert exit_status("--entrypoint-num-gpus=64", "true") == 1
    listing = run("list", "jobs")
    assert all(job.submission_id in listing for job in client.list_jobs() if job.submission_id)


def test_an_interrupt_leaves_the_job_running_until_it_is_stopped(client):
    command = [*LOCALRAY, "job", "submit", "--submission-id=long", "echo $$; exec sleep 1000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as follower:
        follower.stdout.readline(), follower.stdout.readline()
        follower.send_signal(signal.SIGINT)
        assert b"job stop long" in follower.communicate(timeout=PATIENCE)[1]
    assert follower.returncode == 130 and client.get_job_status("long") == JobStatus.RUNNING

    assert run("job", "stop", "long") == "Job 'long' was stopped\n"
    assert not is_running(int(wait_for_lines(client, "long")[0]))


def test_mistakes_get_one_line():
    def submit(*options, status=2):
        return run("job", "submit", *options, "true", status=status)

    assert "Could not find any running cluster" in submit(status=1)
    assert "JSON object" in submit(f"--runtime-env-json={json.dumps([1])}")
    assert "no variable NO_SUCH" in submit("--secret=NO_SUCH")
    assert "hunter2" not in submit("--secret=KEY=hunter2")
    assert "no token here" in run("job", "key", status=1)
