"""The event log, and the commands that print it."""

import os
import sys
from datetime import datetime

import msgspec
import pytest

import localray as ray
from localray.cluster_utils import Cluster
from localray.control import events
from localray.job_submission import JobSubmissionClient
from localray.util import state
from tests.cli.test_cli import localray
from tests.support import run_driver, wait_until


def logged(count, **wanted):
    """Wait until there are so many events with these columns."""
    filters = [(column, "=", value) for column, value in wanted.items()]

    def look():
        found = state.list_cluster_events(filters=filters, detail=True)
        return len(found) == count and found

    return wait_until(look, f"there are {count} events with {wanted}")


@ray.remote(num_cpus=0)
class Mortal:
    def __init__(self, error=None):
        if error:
            raise error

    def pid(self):
        return os.getpid()

    def crash(self):
        print("last words \033[2J", file=sys.stderr, flush=True)
        os._exit(7)


def test_each_turn_of_an_actors_life_has_its_reason(runtime):
    actor = Mortal.options(name="cat", max_restarts=1).remote()
    pid = ray.get(actor.pid.remote())
    actor.crash.remote()
    logged(3, subject="ACTOR")
    actor.crash.remote()

    started, restarting, restarted, died = logged(4, subject="ACTOR")

    assert (started.severity, started["message"]) == ("INFO", "Actor Mortal 'cat' has started.")
    assert restarting.severity == "WARNING" and f"(pid {pid})" in restarting.message
    assert restarted.message.endswith("has restarted.")
    assert died.severity == "ERROR" and "has died, because its worker process" in died.message
    assert "last words" in died.message and died.source_type == "GCS"
    assert started.custom_fields["pid"] == str(pid)
    assert died.custom_fields["actor_id"] == actor._actor_id.hex()
    assert abs(datetime.fromisoformat(died.time) - datetime.now()).total_seconds() < 600

    broken, killed = Mortal.remote(KeyError("weights")), Mortal.remote()
    ray.get(killed.pid.remote())
    ray.kill(killed)
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(ray.remote(max_retries=0)(lambda: os._exit(9)).remote())

    _, failed = logged(2, severity="ERROR")
    assert "its constructor failed" in failed.message and "KeyError: 'weights'" in failed.message
    assert "killed by `ray.kill`" in logged(4, subject="ACTOR", severity="INFO")[-1].message
    assert "9" in logged(1, subject="WORKER")[0].message
    assert state.list_cluster_events(limit=2) == state.list_cluster_events()[-2:]
    assert state.list_cluster_events()[0].custom_fields is None

    listing = "list", "cluster-events", "--address", runtime.address_info["address"]
    shown = localray(*listing, "-f", "severity=error")
    assert "ERROR    Actor Mortal 'cat' has died" in shown and "\n    last words" in shown
    assert "\033" not in shown
    assert "has joined" not in localray(*listing, "--limit=1")
    del broken


def test_a_node_that_left_is_told_from_one_that_died_and_drivers_come_and_go(tmp_path):
    with Cluster() as cluster:
        _, leaving, dying = (cluster.add_node(num_cpus=1) for _ in range(3))
        ray.init(cluster.address)
        cluster.remove_node(leaving)
        dying.kill()
        run_driver(tmp_path, f"import localray; localray.init({cluster.address!r})")

        *joined, left, died = logged(5, subject="NODE")
        _, came, went = logged(3, source_type="JOBS")

    assert all(event.message.endswith("has joined.") for event in joined)
    assert (left.severity, left.custom_fields) == ("INFO", {"node_id": leaving.node_id})
    assert left.message.endswith("has left, because it was removed.")
    assert (died.severity, died.custom_fields) == ("ERROR", {"node_id": dying.node_id})
    assert "has died, because its daemon" in died.message
    assert "Job 02000000 has started." in came.message and ".py" in came.message
    assert went.message == "Job 02000000 has ended, because its driver has left."


def test_a_submitted_job_is_followed_through_its_retry_without_its_secret(runtime):
    JobSubmissionClient().submit_job(
        entrypoint="echo hunter2; exit 3",
        submission_id="nightly",
        secrets={"KEY": "hunter2"},
        max_retries=1,
        retry_delay=0,
    )

    _, *own = logged(6, subject="JOB")

    assert [event.severity for event in own] == ["INFO", "INFO", "WARNING", "INFO", "ERROR"]
    assert {event.custom_fields["submission_id"] for event in own} == {"nightly"}
    assert "has ended as FAILED" in own[-1].message and "exit code 3" in own[-1].message
    assert "hunter2" not in str(own)
    assert not state.list_cluster_events(filters=[("subject", "=", "ACTOR")])


def test_the_log_is_bounded_in_bytes_and_routine_displaces_no_trouble():
    log = events.Events()
    log.add("NODE", "INFO", "joined", {})
    log.add("ACTOR", "ERROR", "crashed", {})
    for number in range(2000):
        log.add("ACTOR", "INFO", f"start {'é' * 10_000} end {number}", {})

    joined, crashed, *routine = log.listing()

    assert (joined.text, crashed.text) == ("joined", "crashed")
    assert routine[-1].text.startswith("start") and routine[-1].text.endswith("end 1999")
    assert events.BYTES_KEPT / 2 < len(msgspec.msgpack.encode(routine)) < events.BYTES_KEPT
