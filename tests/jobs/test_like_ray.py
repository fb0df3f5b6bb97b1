"""What Ray's jobs do too. This also runs on Ray, which takes them only through its dashboard."""

import pytest

from localray.job_submission import JobStatus, JobSubmissionClient
from tests.support import wait_until


@pytest.mark.timeout(300)
@pytest.mark.init(include_dashboard=True)
def test_jobs_succeed_fail_stop_and_are_deleted(runtime, tmp_path):
    client = JobSubmissionClient(runtime["address"])
    (tmp_path / "greeting").write_text("hello")
    environment = {"working_dir": str(tmp_path), "env_vars": {"NAME": "Ada"}}
    good = client.submit_job(
        entrypoint="echo $(cat greeting) $NAME", runtime_env=environment, metadata={"by": "me"}
    )
    bad = client.submit_job(entrypoint="exit 3", submission_id="bad")
    endless = client.submit_job(entrypoint="sleep 600")

    wait_until(lambda: client.get_job_status(endless) == JobStatus.RUNNING, "it runs", 60)
    with pytest.raises(RuntimeError):
        client.delete_job(endless)
    assert client.stop_job(endless)
    wait_until(lambda: all(job.status.is_terminal() for job in submitted(client)), "all have ended")

    ends = {job.submission_id: job for job in submitted(client)}
    assert [ends[id].status for id in (good, "bad", endless)] == ["SUCCEEDED", "FAILED", "STOPPED"]
    assert (ends[good].metadata, ends[bad].driver_exit_code) == ({"by": "me"}, 3)
    assert "hello Ada\n" in client.get_job_logs(good)
    assert not client.stop_job(good)
    with pytest.raises(RuntimeError):
        client.submit_job(entrypoint="true", submission_id=bad)
    assert client.delete_job(bad)
    with pytest.raises(RuntimeError):
        client.get_job_info(bad)


def submitted(client):
    return [job for job in client.list_jobs() if job.type == "SUBMISSION"]
