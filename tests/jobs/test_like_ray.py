"""What Ray's jobs do too. This also runs on Ray, which takes them only through its dashboard."""

import socket

import pytest

from localray.cluster_utils import Cluster
from localray.job_submission import JobStatus, JobSubmissionClient
from tests.support import wait_until


@pytest.fixture
def client():
    """On Ray, the node that other tests share has the usual port of the agent that runs jobs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        node = {"include_dashboard": True, "dashboard_agent_listen_port": free.getsockname()[1]}
    with Cluster(initialize_head=True, connect=True, head_node_args=node) as cluster:
        yield JobSubmissionClient(cluster.address)


def test_jobs_succeed_fail_stop_and_are_deleted(client, tmp_path):
    bad = wait_until(lambda: submit_once_ready(client, "exit 3"), "jobs are taken", 90)
    (tmp_path / "greeting").write_text("hello")
    environment = {"working_dir": str(tmp_path), "env_vars": {"NAME": "Ada"}}
    good = client.submit_job(
        entrypoint="echo $(cat greeting) $NAME", runtime_env=environment, metadata={"by": "me"}
    )
    endless = client.submit_job(entrypoint="sleep 600")

    wait_until(lambda: client.get_job_status(endless) == JobStatus.RUNNING, "it runs", 60)
    with pytest.raises(RuntimeError):
        client.delete_job(endless)
    assert client.stop_job(endless)
    wait_until(lambda: all(job.status.is_terminal() for job in submitted(client)), "all have ended")

    ends = {job.submission_id: job for job in submitted(client)}
    assert [ends[id].status for id in (good, bad, endless)] == ["SUCCEEDED", "FAILED", "STOPPED"]
    assert (ends[good].metadata, ends[bad].driver_exit_code) == ({"by": "me"}, 3)
    assert "hello Ada\n" in client.get_job_logs(good)
    assert not client.stop_job(good)
    with pytest.raises(RuntimeError):
        client.submit_job(entrypoint="true", submission_id=bad)
    assert client.delete_job(bad)
    with pytest.raises(RuntimeError):
        client.get_job_info(bad)


def submit_once_ready(client, entrypoint):
    """Ray answers requests some time before it can run a job."""
    try:
        return client.submit_job(entrypoint=entrypoint)
    except RuntimeError as error:
        if "No available agent" not in str(error):
            raise
        return None


def submitted(client):
    return [job for job in client.list_jobs() if job.type == "SUBMISSION"]
