"""Ray's own client and `ray job`, against our server.

It needs Ray, here or in the interpreter that LOCALRAY_TEST_RAY_PYTHON names. No Ray cluster starts.
"""

import os
import subprocess
import sys

import pytest

from tests import commands
from tests.environments import write, write_wheel, write_zip
from tests.jobs.support import started_head

RAY_PYTHON = os.environ.get("LOCALRAY_TEST_RAY_PYTHON", sys.executable)

PROGRAM = """
import asyncio, sys, time
from ray.job_submission import JobStatus, JobSubmissionClient, JobType

client = JobSubmissionClient(sys.argv[1])
assert type(client).__module__.startswith("ray.") and client.get_version() == "4"


async def follow(id):
    return "".join([text async for text in client.tail_job_logs(id)])


env = {"working_dir": "project", "py_modules": ["tools", sys.argv[2]], "env_vars": {"A": "1"}}
id = client.submit_job(
    entrypoint="python main.py", runtime_env=env, metadata={"by": "me"}, entrypoint_num_cpus=0.5
)
log = asyncio.run(follow(id))
assert log == client.get_job_logs(id) == "tool 1.0 1\\n", log
job = client.get_job_info(id)
assert (job.status, job.type) == (JobStatus.SUCCEEDED, JobType.SUBMISSION)
assert job.metadata == {"by": "me"}
assert client.list_jobs() == [job] and job.driver_info.id == job.job_id

id = client.submit_job(entrypoint="cat note; sleep 1000", runtime_env={"working_dir": "packed.zip"})
while client.get_job_logs(id) != "zipped":
    time.sleep(0.05)
assert client.stop_job(id) and asyncio.run(follow(id)) == "zipped"
assert client.get_job_status(id) == JobStatus.STOPPED and client.delete_job(id)
"""
MAIN = """
import os, ray

@ray.remote(num_cpus=0.5)
def look():
    import extra, tools
    return tools.NAME, extra.VALUE, os.environ["A"]

print(*ray.get(look.remote()))
"""


@pytest.fixture
def with_ray(tmp_path):
    probe = "import importlib.util as u; raise SystemExit(not u.find_spec('ray._raylet'))"
    if subprocess.run([RAY_PYTHON, "-c", probe], capture_output=True).returncode:
        pytest.skip("could not import 'ray'")

    def run(*arguments, status=0, **variables):
        quiet = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "no_proxy": "*"}
        environment = os.environ | quiet | {"RAY_AUTH_MODE": "token"} | variables
        done = subprocess.run(
            [RAY_PYTHON, *map(str, arguments)],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_rays_client_and_command_work(with_ray, tmp_path):
    write(tmp_path, {"project/main.py": MAIN, "tools/__init__.py": "NAME = 'tool'"})
    write_zip(tmp_path / "packed.zip", {"note": "zipped"})
    with started_head("--jobs-tls-address=127.0.0.1:0") as head:
        key = {"RAY_AUTH_TOKEN": commands.run("job", "key").strip()}
        (tmp_path / "ca.pem").write_text(commands.run("job", "certificate"))

        def ray_job(command, *arguments, address=head.url, **options):
            start = ("-m", "ray.scripts.scripts", "job", command, f"--address={address}")
            return with_ray(*start, *arguments, **key | options)

        with_ray("-c", PROGRAM, head.url, write_wheel(tmp_path, "extra"), **key)

        failing = ("--submission-id=cli", "--working-dir=project", "--", "sh", "-c", "ls; exit 3")
        printed = ray_job("submit", "--verify=ca.pem", *failing, address=head.tls_url, status=1)
        assert "main.py" in printed and "exit code 3" in printed
        assert "Job 'cli' failed" in ray_job("status", "cli")
        assert "main.py" in ray_job("logs", "cli", "--follow")
        assert "submission_id='cli'" in ray_job("list")
        assert "Job 'cli' failed" in ray_job("stop", "cli")
        assert "deleted successfully" in ray_job("delete", "cli")
        assert "AuthenticationError" in ray_job("list", status=1, RAY_AUTH_TOKEN="0" * 64)
