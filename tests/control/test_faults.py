"""Control outlives its own bugs and shortages, or says why it cannot."""

import os
import resource
import signal

import psutil
import pytest

import localray as ray
from localray.cluster.admin import Admin
from localray.control.actors import Actors
from localray.control.groups import Groups
from localray.control.placement import Placer
from localray.control.polls import Polls
from localray.exceptions import ActorDiedError, LocalRayletDiedError, RaySystemError
from localray.protocol import messages as m
from tests.support import PATIENCE

in_threads = pytest.mark.init(local_mode=True)  # So that a test can plant a bug in control.


@ray.remote(num_cpus=0)
class Echo:
    def echo(self, value):
        return value


@ray.remote
def call(function, *args):
    return function(*args)


@pytest.fixture
def errors(runtime):
    """A tool that is told of the cluster's errors."""
    with Admin(ray.get_runtime_context().gcs_address) as admin:
        admin.ask(m.SubscribeToErrors())
        yield admin


def planted(*_):
    raise ZeroDivisionError("planted")


def control_process():
    return psutil.Process(ray.get(call.remote(os.getsid, 0))).parent()


@in_threads
def test_a_handler_that_raises_costs_only_its_connection(errors, monkeypatch):
    actor = Echo.remote()
    monkeypatch.setattr(Groups, "statuses", planted)

    with Admin(errors.address) as tool, pytest.raises(ConnectionError, match="planted"):
        tool.ask(m.ListGroups())

    assert "ZeroDivisionError: planted (in planted" in errors.receive(PATIENCE).text
    assert ray.get(actor.echo.remote(1)) == 1


@in_threads
def test_a_driver_is_told_why_its_connection_was_closed(errors, monkeypatch):
    monkeypatch.setattr(Groups, "statuses", planted)

    with pytest.raises(RaySystemError, match="planted"):
        ray.util.placement_group_table()

    assert errors.ask(m.ListNodes())


@in_threads
def test_an_actor_whose_message_meets_a_fault_dies_with_the_reason(runtime, monkeypatch):
    monkeypatch.setattr(Actors, "on_constructed", planted)

    with pytest.raises(ActorDiedError, match="planted"):
        ray.get(Echo.remote().echo.remote(1), timeout=PATIENCE)
    assert ray.get(call.remote(int), timeout=PATIENCE) == 0


@in_threads
def test_a_demand_on_which_the_scheduler_raises_fails_alone(runtime, monkeypatch):
    choose = Placer.choose

    def choose_or_fail(self, needs, *rest):
        return planted() if "memory" in dict(needs.resources) else choose(self, needs, *rest)

    monkeypatch.setattr(Placer, "choose", choose_or_fail)

    with pytest.raises(RaySystemError, match="planted"):
        ray.get(call.options(memory=1).remote(int), timeout=PATIENCE)
    assert ray.get(call.remote(int), timeout=PATIENCE) == 0


@in_threads
def test_a_fault_that_damages_the_books_ends_the_cluster_with_the_reason(errors, monkeypatch):
    def miscount(self, only):
        next(iter(self._nodes.values())).resource_pool.ledger.available["CPU"] += 1
        planted()

    monkeypatch.setattr(Groups, "statuses", miscount)
    stuck = call.options(num_cpus=64).remote(int)

    with Admin(errors.address) as tool, pytest.raises(ConnectionError):
        tool.ask(m.ListGroups())

    with pytest.raises(RaySystemError, match=r"(?s)ended the cluster.*miscounted.*planted"):
        ray.get(stuck, timeout=PATIENCE)


def test_a_timer_may_fail_once_but_not_for_good(monkeypatch, request):
    failures = [ZeroDivisionError("once")]

    def tick(self):
        if failures and is_armed:
            raise failures[0] if is_lasting else failures.pop()

    is_armed = is_lasting = False
    monkeypatch.setattr(Polls, "tick", tick)
    monkeypatch.setattr("localray.control.server._MOST_FAULTY_TICKS", 3)
    request.applymarker(in_threads)
    errors, is_armed = request.getfixturevalue("errors"), True

    assert "once" in errors.receive(PATIENCE).text
    assert ray.get(call.remote(int)) == 0
    is_lasting = True
    failures.append(ZeroDivisionError("for good"))
    with pytest.raises(RaySystemError, match=r"ended the cluster.*for good"):
        ray.get(call.options(num_cpus=64).remote(int), timeout=PATIENCE)


def test_out_of_descriptors_control_says_so_and_recovers(errors):
    control, old = control_process(), [Echo.remote() for _ in range(2)]
    ray.get([actor.echo.remote(0) for actor in old])
    limit = control.num_fds()
    control.rlimit(resource.RLIMIT_NOFILE, (limit, limit))

    waiting = Echo.remote().echo.remote("served")

    assert f"may have {limit}" in errors.receive(PATIENCE).text
    assert ray.get(old[0].echo.remote(1)) == 1
    ray.kill(old[1])
    assert ray.get(waiting, timeout=PATIENCE) == "served"


def test_a_killed_daemon_is_reported_with_its_signal_and_ends_waits_for_groups(errors):
    daemon = ray.get(call.remote(os.getsid, 0))
    group = ray.util.placement_group([{"CPU": 64}])
    before = group.ready()

    os.kill(daemon, signal.SIGKILL)

    text = errors.receive(PATIENCE).text
    assert "its daemon was killed by SIGKILL" in text
    assert "has missed too many heartbeats from it" in text
    for ref in before, group.ready(), ray.util.placement_group([{"CPU": 1}]).ready():
        with pytest.raises(LocalRayletDiedError):
            ray.get(ref, timeout=PATIENCE)
    with pytest.raises(LocalRayletDiedError):
        group.wait(PATIENCE)
