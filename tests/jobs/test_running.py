"""Jobs on a private runtime, through the client."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

import localray as ray
from localray.cluster.admin import Admin
from localray.job_submission import JobInfo, JobStatus, JobSubmissionClient, JobType
from localray.protocol.messages import Inspect, ListStatuses, ReadPackage
from localray.util import state
from tests.environments import write, write_wheel
from tests.jobs.support import (
    everything_in,
    finished,
    job_server,
    run,
    start_sleeper,
    until_exists,
    wait_for_lines,
    wait_for_status,
)
from tests.support import PATIENCE, is_running, start_driver, wait_for_exit, wait_until


def test_a_private_runtime_takes_jobs_with_no_port_and_keeps_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("LOCALRAY_JOB_HISTORY")
    address = ray.init("local", num_cpus=1)["address"]
    assert [job.type for job in state.list_jobs()] == ["DRIVER"]
    assert not job_server(address), "only a request for jobs starts it"

    client = JobSubmissionClient(metadata={"team": "a", "run": "0"})
    job, log = run(client, "echo out; echo err >&2; cat; nice", metadata={"run": "1"})

    assert (job.status, job.driver_exit_code, job.job_id) == (JobStatus.SUCCEEDED, 0, None)
    assert log == client.get_job_logs(job.submission_id) == f"out\nerr\n{os.nice(0)}\n"
    assert job.metadata == {"team": "a", "run": "1"} and job.start_time <= job.end_time
    assert json.loads(job.json()) == job.dict()
    assert [job.type for job in client.list_jobs()] == [JobType.SUBMISSION, JobType.DRIVER]
    assert (client.get_address(), client.get_version()) == (address, "4")
    assert not any(p.net_connections("inet") for p in psutil.Process().children(recursive=True))
    ray.shutdown()
    assert not list(tmp_path.iterdir())


def test_the_driver_and_its_tasks_get_the_environment_and_the_secrets(client, tmp_path):
    secret = "s3cr3t-value"
    main = """if True:
        import os, ray, helper
        try:
            ray.init(runtime_env={"env_vars": {"A": "other"}})
        except ValueError as error:
            print(error)
        ray.init(runtime_env={"env_vars": {"B": "2"}})

        @ray.remote
        def look():
            import extra
            print("the task has", os.environ["KEY"])
            return helper.VALUE, extra.VALUE, os.environ["A"], os.environ["B"], open("data").read()

        # One write, so that the task's line cannot arrive between the words.
        words = *ray.get(look.remote()), os.environ["KEY"][::-1]
        print(" ".join(map(str, words)) + "\\n", end="")
        raise SystemExit(os.environ["KEY"])
    """
    files = {"main.py": main, "helper.py": "VALUE = 'helped'", "data": "read", "big.bin": ""}
    env = {
        "working_dir": write(tmp_path / "project", files),
        "py_modules": [write_wheel(tmp_path, "extra")],
        "env_vars": {"A": "1"},
        "excludes": ["*.bin"],
    }

    job, log = run(
        client, f"ls; python main.py $KEY # {secret}", runtime_env=env, secrets={"KEY": secret}
    )

    assert log.startswith("data\nhelper.py\nmain.py\nFailed to merge the Job's runtime env")
    assert f"helped 1.0 1 2 read {secret[::-1]}\n" in log and "the task has ***\n" in log
    assert (job.status, job.error_type) == (JobStatus.FAILED, "JOB_ENTRYPOINT_COMMAND_ERROR")
    assert "exit code 1" in job.message and "***" in job.message
    assert client.get_job_info(job.job_id) == job and job.driver_info.id == job.job_id
    assert state.get_job(job.submission_id) == state.get_job(job.job_id)
    (task,) = state.list_tasks(filters=[("name", "=", "look")])
    assert "".join(state.get_log(task_id=task.task_id)) == "the task has ***\n"
    assert "".join(state.get_log(submission_id=job.submission_id)) == log
    tables = (state.list_jobs, state.list_actors, state.list_tasks, state.list_runtime_envs)
    assert secret not in repr([log, client.list_jobs(), *(table(detail=True) for table in tables)])
    assert secret.encode() not in everything_in(os.environ["LOCALRAY_JOB_HISTORY"])
    with Admin(client.get_address()) as admin:
        assert secret not in repr(admin.ask(Inspect("jobs")))
        package = ReadPackage(job.runtime_env["working_dir"], 0)
        wait_until(lambda: admin.ask(package) is None, "control has dropped the package")


def test_no_tool_shows_a_secret_from_an_error_an_environment_or_a_status(client, tmp_path):
    main = """if True:
        import os, sys, ray
        key = os.environ["KEY"]
        ray.init(runtime_env={"env_vars": {"COPY": key}})

        def refuse(*_):
            raise ValueError(f"401 for {key}")

        def crash(*_):
            print(key, file=sys.stderr, flush=True)
            os._exit(1)

        actor = ray.remote(type("Actor", (), {"__init__": refuse, "crash": crash})).remote()
        refs = [ray.remote(max_retries=0)(each).remote() for each in (refuse, crash)]
        ray.wait([*refs, actor.crash.remote()], num_returns=3)
        ray.util.publish_status("Logins", lambda: [{"Error": key}]).close()
    """
    env = {"working_dir": write(tmp_path / "project", {"main.py": main})}

    job, _ = run(client, "python main.py", runtime_env=env, secrets={"KEY": "hunter2"})

    assert job.status == JobStatus.SUCCEEDED
    with Admin(client.get_address()) as admin:
        answers = [admin.ask(it) for it in (ListStatuses(), Inspect("jobs"), Inspect("workers"))]
    answers += [table(detail=True) for table in (state.list_tasks, state.list_actors)]
    for shown in map(repr, answers):
        assert "***" in shown and "hunter2" not in shown


def test_following_loses_no_byte_and_splits_no_character(client, tmp_path):
    lines = "yes 'é€ line' | head -n 200000; printf 'bad \\377 end'"
    id = client.submit_job(entrypoint=f"echo first; {until_exists(tmp_path / 'go')}; {lines}")

    async def follow():
        pieces = []
        async for piece in client.tail_job_logs(id):
            (tmp_path / "go").touch()
            pieces.append(piece)
        return pieces

    first, *rest = asyncio.run(follow())

    assert first == "first\n"
    assert "".join(rest) == "é€ line\n" * 200_000 + "bad \ufffd end"
    assert client.get_job_logs(id) == "".join([first, *rest])
    last = state.get_log(submission_id=id, tail=2, follow=True, errors="replace")
    assert "".join(last) == "é€ line\nbad \ufffd end"


def test_no_process_outlasts_its_job(client, tmp_path):
    tree = (
        "(setsid sleep 1000 & echo $!); "
        """bash -c 'trap "" TERM; echo $$; exec sleep 1000' & """
        """bash -c 'trap "echo tidied; exit" TERM; echo $$; sleep 1000 & wait' & wait"""
    )
    env = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "2"}}
    id = client.submit_job(entrypoint=tree, runtime_env=env)
    pids = list(map(int, wait_for_lines(client, id, 3)))

    assert client.stop_job(id)

    job, log = finished(client, id)
    assert (job.status, job.driver_exit_code) == (JobStatus.STOPPED, None) and "tidied" in log
    assert not any(map(is_running, pids)) and not client.stop_job(id)

    job, log = run(client, "setsid sleep 1000 & echo $!")
    assert job.status == JobStatus.SUCCEEDED and not is_running(int(log))

    job, _ = run(client, "kill 0")
    assert job.driver_exit_code == -signal.SIGTERM and ray.nodes()[0]["Alive"]

    job, _ = run(client, f"setsid sleep 1000 & echo $! >{tmp_path}/pid; kill -9 $PPID; sleep 1000")
    assert job.error_type == "JOB_SUPERVISOR_ACTOR_DIED"
    wait_for_exit(int((tmp_path / "pid").read_text()))


SLOW_SPAWN = """
import os
import time

def spawn_and_linger(path, arguments, variables, *, spawn=os.posix_spawn, **options):
    pid = spawn(path, arguments, variables, **options)
    while "LINGER_UNTIL" in variables and not os.path.exists(variables["LINGER_UNTIL"]):
        time.sleep(0.01)
    return pid

os.posix_spawn = spawn_and_linger
"""


@pytest.mark.parametrize("is_stopped", [False, True], ids=["its supervisor dies", "it is stopped"])
def test_nor_does_one_whose_launch_was_not_yet_confirmed(monkeypatch, tmp_path, is_stopped):
    monkeypatch.setenv("PYTHONPATH", str(write(tmp_path, {"sitecustomize.py": SLOW_SPAWN})))
    ray.init(num_cpus=1)
    client, pids, confirmation = JobSubmissionClient(), tmp_path / "pids", tmp_path / "confirm"
    pids.touch()
    id = client.submit_job(
        entrypoint=f'setsid sh -c "echo $PPID \\$\\$ >{pids}; exec sleep 1000" & wait',
        runtime_env={"env_vars": {"LINGER_UNTIL": str(confirmation)}},
    )
    supervisor, sleeper = map(int, wait_until(pids.read_text, "the job has detached").split())
    assert client.get_job_status(id) == JobStatus.PENDING

    if is_stopped:
        assert client.stop_job(id)
        confirmation.touch()
    else:
        os.kill(supervisor, signal.SIGKILL)

    job, _ = finished(client, id)
    assert (job.status, job.error_type) == (
        (JobStatus.STOPPED, None) if is_stopped else (JobStatus.FAILED, "JOB_SUPERVISOR_ACTOR_DIED")
    )
    wait_for_exit(sleeper)


@pytest.mark.init(num_gpus=1, labels={"zone": "a"})
def test_jobs_wait_in_order_for_resources_and_can_be_stopped_meanwhile(client):
    holder, _ = start_sleeper(client, entrypoint_num_cpus=1)
    large, small, last = (
        client.submit_job(entrypoint="true", entrypoint_num_cpus=cpus) for cpus in (2, 1, 1)
    )
    options = {"entrypoint_num_gpus": 1, "entrypoint_label_selector": {"zone": "a"}}

    assert run(client, "echo $CUDA_VISIBLE_DEVICES", entrypoint_memory=1e6, **options)[1] == "0\n"

    assert ray.available_resources()["CPU"] == 1
    assert "waits for {CPU: 2}" in client.get_job_info(large).message
    assert "behind a job that waits" in client.get_job_info(small).message
    for id in (last, large):
        assert client.stop_job(id) and finished(client, id)[0].status == JobStatus.STOPPED
    assert finished(client, small)[0].status == JobStatus.SUCCEEDED
    client.stop_job(holder)
    finished(client, holder)
    wait_until(lambda: ray.available_resources()["CPU"] == 2, "the CPUs are free")


@pytest.mark.init(_system_config={"max_running_jobs": 1})
def test_a_thousand_queued_jobs_keep_their_places(client, tmp_path):
    blocker, _ = start_sleeper(client)
    ids = [client.submit_job(entrypoint=f"echo {n} >>{tmp_path}/order") for n in range(1000)]

    waiting = [job for job in client.list_jobs() if job.status == JobStatus.PENDING]
    assert [job.submission_id for job in waiting] == ids
    assert "max_running_jobs is 1" in waiting[-1].message

    for number, id in enumerate(ids):  # Running them all would take too long.
        assert number % 111 == 0 or client.stop_job(id)
    client.stop_job(blocker)
    finished(client, ids[-1])
    assert (tmp_path / "order").read_text().split() == list(map(str, range(0, 1000, 111)))


def test_a_failed_job_is_retried_under_its_id_with_a_growing_delay(client, tmp_path):
    flaky = f"echo try | tee -a {tmp_path}/tries; [ $(wc -l <{tmp_path}/tries) = 3 ]"

    job, log = run(client, flaky, max_retries=5, retry_delay=0.01)

    assert (job.status, job.attempts, job.error_type) == (JobStatus.SUCCEEDED, 3, None)
    assert log.count("try\n") == 3 and re.findall(r"starts in (\S+) s", log) == ["0.01", "0.02"]

    job, _ = run(client, "exit 7", max_retries=1, retry_delay=0)
    assert (job.status, job.attempts, job.driver_exit_code) == (JobStatus.FAILED, 2, 7)

    resting = client.submit_job(entrypoint="false", max_retries=1, retry_delay=1000)
    wait_for_lines(client, resting)
    assert client.get_job_status(resting) == JobStatus.PENDING and client.stop_job(resting)
    assert client.get_job_status(resting) == JobStatus.STOPPED


def test_a_job_that_cannot_start_fails_and_says_why(client, tmp_path):
    def failure(entrypoint="true", **options):
        job, log = run(client, entrypoint, **options)
        assert job.status == JobStatus.FAILED and log == job.message + "\n"
        return f"{job.error_type} {job.message}"

    assert re.match(r".*UNSCHEDULABLE .*{CPU: 3}.*{CPU: 2}", failure(entrypoint_num_cpus=3))
    assert "no node has the labels" in failure(entrypoint_label_selector={"zone": "nowhere"})
    if sys.platform == "linux":  # It limits each argument to 128 KiB.
        assert "START_ERROR" in failure(":" + " x" * 400_000)
    launcher = write(tmp_path, {"launch": "echo no such toolchain >&2; exit 1"}) / "launch"
    said = failure(runtime_env={"py_executable": f"sh {launcher}"})
    assert "RUNTIME_ENV_SETUP_FAILURE" in said and "no such toolchain" in said

    slow = (
        write(tmp_path, {"slow": f"echo $$ >{tmp_path}/pid; exec sleep 1000", "pid": ""}) / "slow"
    )
    id = client.submit_job(entrypoint="true", runtime_env={"py_executable": f"sh {slow}"})
    pid = wait_until((tmp_path / "pid").read_text, "the set-up has begun")
    assert "being set up" in client.get_job_info(id).message and client.stop_job(id)
    wait_for_status(client, id, JobStatus.STOPPED)
    wait_for_exit(int(pid))


def test_a_driver_that_was_not_submitted_can_be_stopped(client, tmp_path):
    source = f"""
        import time, localray as ray
        ray.init({client.get_address()!r})
        print(ray.get_runtime_context().get_job_id(), flush=True)
        time.sleep(1000)
    """
    with start_driver(tmp_path, source) as driver:
        try:
            id = driver.stdout.readline().strip()
            assert client.get_job_info(id).driver_info.pid == str(driver.pid)
            with pytest.raises(RuntimeError, match="was not submitted"):
                client.get_job_logs(id)

            assert client.stop_job(id)

            assert driver.wait(PATIENCE) == -signal.SIGTERM
        finally:
            driver.kill()
    wait_for_status(client, id, JobStatus.STOPPED)
    assert not client.stop_job(id)


def test_mistakes_are_refused_with_their_cause(client, tmp_path):
    for options, error, cause in [
        ({"entrypoint": ["ls"]}, TypeError, "entrypoint"),
        ({"entrypoint": " "}, ValueError, "non-empty"),
        ({"entrypoint": "a\0"}, ValueError, "NUL"),
        ({"submission_id": "a/b"}, ValueError, "no slash"),
        ({"submission_id": ""}, ValueError, "from 1 to 256"),
        ({"metadata": {"a": 1}}, TypeError, "metadata"),
        ({"metadata": {"a": "x" * 2**20}}, RuntimeError, "limit is 1 MiB"),
        ({"entrypoint_num_cpus": -1}, ValueError, "negative"),
        ({"entrypoint_num_gpus": 1.5}, ValueError, "whole number"),
        ({"max_retries": -1}, ValueError, "negative"),
        ({"retry_delay": float("nan")}, ValueError, "retry_delay"),
        ({"secrets": {"a=b": "c"}}, ValueError, "names of variables"),
        ({"runtime_env": {"conda": "x"}}, ValueError, "does not support"),
        ({"runtime_env": {"working_dir": tmp_path / "no"}}, ValueError, "does not exist"),
        ({"runtime_env": {"working_dir": "gcs://gone.zip"}}, RuntimeError, "has no gcs://"),
    ]:
        with pytest.raises(error, match=cause):
            client.submit_job(**{"entrypoint": "true", **options})
    assert [job.type for job in client.list_jobs()] == [JobType.DRIVER]

    id, _ = start_sleeper(client, submission_id="é?#%20")
    with pytest.raises(RuntimeError, match="already exists"):
        client.submit_job(entrypoint="true", job_id=id)
    with pytest.raises(RuntimeError, match="non-terminal state RUNNING"):
        client.delete_job(id)
    client.stop_job(id)
    finished(client, id)
    assert client.delete_job(id)
    for call in (client.get_job_info, client.get_job_logs, client.stop_job, client.delete_job):
        with pytest.raises(RuntimeError, match=r"status code 404: Job .* does not exist"):
            call(id)
    assert run(client, "echo again", submission_id=id)[1] == "again\n"


def test_with_no_cluster_that_takes_jobs_the_client_says_so():
    with pytest.raises(ConnectionError, match="Could not find any running cluster"):
        JobSubmissionClient()
    with ray.init(local_mode=True), pytest.raises(RuntimeError, match="local_mode takes no jobs"):
        JobSubmissionClient("auto")


def test_job_info_survives_json():
    info = JobInfo("RUNNING", "ls", metadata={"a": "b"})

    assert JobInfo.from_json(json.loads(json.dumps(info.to_json()))) == info
    assert f"{info.status}" == "RUNNING" and not info.status.is_terminal()


def test_the_alias_has_the_module():
    source = (
        "from ray.job_submission import JobSubmissionClient as C\n"
        "from ray.dashboard.modules.job.sdk import JobSubmissionClient as D\n"
        "print(C is D and C.__module__)"
    )
    command = [sys.executable, "-m", "localray", "run", sys.executable, "-c", source]

    assert subprocess.check_output(command, text=True).startswith("localray.job_submission")
