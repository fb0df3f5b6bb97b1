"""Jobs whose entrypoints run on a node that drains."""

import localray as ray
from localray.cluster import drain_nodes
from localray.job_submission import JobStatus, JobSubmissionClient
from tests.cluster.conftest import cluster  # noqa: F401
from tests.cluster.support import start
from tests.jobs.support import finished, until_exists, wait_for_lines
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
