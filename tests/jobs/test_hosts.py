"""Jobs on a cluster of several hosts, submitted from a host that has no node."""

from localray.job_submission import JobStatus, JobSubmissionClient
from tests.environments import write
from tests.hosts.conftest import lab  # noqa: F401
from tests.jobs.support import finished, run, start_sleeper


def test_a_job_runs_where_its_resources_are_and_fails_with_that_node(lab, tmp_path):  # noqa: F811
    head, other = lab.host("head"), lab.host("other")
    head.start()
    other.start()
    lab.host("laptop").enter()
    client = JobSubmissionClient(f"ray://{lab.address}")
    main = (
        "import ray; ray.init(); print(len(ray.nodes()), ray.get_runtime_context().get_node_id())"
    )
    env = {"working_dir": write(tmp_path / "project", {"main.py": main})}
    there = {"entrypoint_resources": {"other": 100}}

    job, log = run(client, "python main.py", runtime_env=env, **there)

    assert log == f"2 {job.driver_node_id}\n"
    assert run(client, "true")[0].driver_node_id != job.driver_node_id

    running, _ = start_sleeper(client, **there)
    waiting = client.submit_job(entrypoint="true", **there)
    other.localray("stop")
    ends = [finished(client, id)[0] for id in (running, waiting)]
    assert [(job.status, job.error_type) for job in ends] == [
        (JobStatus.FAILED, "JOB_SUPERVISOR_ACTOR_DIED"),
        (JobStatus.FAILED, "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE"),
    ]
