"""Jobs whose entrypoints run on a node that drains."""

import localray as ray
from localray.cluster import drain_nodes
from localray.job_submission import JobStatus, JobSubmissionClient
from tests.cli.test_cli import localray
from tests.cluster.conftest import cluster  # noqa: F401
from tests.cluster.support import start
from tests.jobs.support import finished, job_server, until_exists, wait_for_lines
from tests.support import wait_until


def test_a_job_runs_to_the_deadline_which_spends_no_retry(cluster, tmp_path):  # noqa: F811
    (old,) = start(cluster, {"num_cpus": 3})
    client = JobSubmissionClient()

    def submit(file, **options):
        entrypoint = f"echo started; {until_exists(tmp_path / file)}; exit 3"
        id = client.submit_job(entrypoint=entrypoint, entrypoint_num_cpus=1, **options)
        wait_for_lines(client, id)
        return id

    quick, mortal = submit("early"), submit("late")
    retried = submit("late", max_retries=1, retry_delay=0)
    new = cluster.add_node(num_cpus=1)
    drain_nodes(old.address, [old.node_id], deadline=None)
    (tmp_path / "early").touch()
    assert finished(client, quick)[0].driver_exit_code == 3

    drain_nodes(old.address, [old.node_id], deadline=0.1, reason="new kernel")
    wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 2, "the node has ended")
    (tmp_path / "late").touch()
    job = finished(client, mortal)[0]
    assert job.status == JobStatus.FAILED and "it was drained (new kernel)" in job.message
    job = finished(client, retried)[0]
    assert (job.attempts, job.driver_exit_code, job.driver_node_id) == (3, 3, new.node_id)


def test_the_heads_node_waits_for_the_queue_and_not_for_an_idle_server(cluster):  # noqa: F811
    head = cluster.add_node(num_cpus=0)
    cluster.add_node(num_cpus=1)
    client = JobSubmissionClient(cluster.address)
    program = "import ray; ray.get(ray.remote(abs).remote(1))"
    hog, queued = (
        client.submit_job(entrypoint=f'python -c "{program}"', entrypoint_num_cpus=1) for _ in "12"
    )
    wait_until(lambda: "1 x entrypoint of a submitted job" in client.get_job_logs(hog), "it stalls")

    def status():
        return localray("status", "--address", cluster.address)

    drain_nodes(cluster.address, [head.node_id], deadline=None)
    assert "2 submitted jobs" in status()
    client.stop_job(queued)
    client.stop_job(hog)

    wait_until(lambda: "dead, because it was drained\n" in status(), "the head's node has ended")
    wait_until(lambda: not job_server(cluster.address), "the job server has gone with it")
    assert [client.get_job_status(id) for id in (hog, queued)] == [JobStatus.STOPPED] * 2
