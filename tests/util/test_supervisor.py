"""The supervisor under the job pool, Data and Tune."""

import os

import pytest

import localray as ray
from localray.util.pools.roster import ActorState
from localray.util.pools.supervisor import ActorSupervisor, Retirement
from tests.support import is_running, wait_for_exit, wait_until


@ray.remote(num_cpus=0)
class Worker:
    def run(self, function, *args):
        return function(*args)


@pytest.fixture
def supervisor(runtime):
    supervisor = ActorSupervisor(Worker)
    yield supervisor
    supervisor.kill_all()


def run(supervisor, actor, function, *args):
    return supervisor.collect(actor, actor.handle.run.remote(function, *args))


def advance_until(supervisor, condition, description):
    def advance():
        for actor, ref in supervisor.wait(0.01):
            supervisor.collect(actor, ref)
        return condition()

    wait_until(advance, description)


def retirement(clean_up=os.getpid, keep=False, drain_seconds=600, clean_up_seconds=600):
    return Retirement(
        drain_seconds, lambda handle: handle.run.remote(clean_up), clean_up_seconds, lambda _: keep
    )


def test_growing_replaces_an_actor_that_was_lost(supervisor):
    roster = supervisor.roster
    supervisor.grow(2)
    assert roster.least_busy() is None
    advance_until(supervisor, lambda: len(roster.idle) == 2, "both have started")
    lost, survivor = roster.actors

    with pytest.raises(ray.exceptions.ActorDiedError):
        run(supervisor, lost, os._exit, 1)
    supervisor.grow(2)

    assert [actor.state.name for actor in roster.actors] == ["LOST", "READY", "STARTING"]
    assert roster.least_busy() is survivor


def test_the_death_of_an_actor_that_it_called_does_not_lose_an_actor(supervisor):
    def call_one_that_dies():
        ray.get(Worker.remote().run.remote(os._exit, 1))

    actor = supervisor.start()
    with pytest.raises(ray.exceptions.RayActorError):
        run(supervisor, actor, call_one_that_dies)

    assert actor.state is ActorState.READY


@pytest.mark.parametrize(("keep", "last_state"), [(False, "ENDED"), (True, "READY")])
def test_a_retiring_actor_finishes_its_calls_and_then_cleans_up(supervisor, gate, keep, last_state):
    ended = []
    actor = supervisor.start(on_end=lambda: ended.append(True))
    supervisor.roster.add_call(actor, actor.handle.run.remote(gate.pass_through))
    (pid,) = gate.wait_for_arrivals()

    supervisor.retire(actor, retirement(clean_up=gate.pass_through, keep=keep))
    assert supervisor.wait(0) == []
    assert actor.state is ActorState.DRAINING
    gate.open()
    advance_until(supervisor, lambda: not supervisor.retiring_count, "it has retired")

    assert gate.arrivals() == [pid, pid]
    assert actor.state.name == last_state
    assert len(ended) == (not keep)


@pytest.mark.parametrize("stage", ["drain", "clean_up"])
def test_a_retiring_actor_that_misses_a_deadline_is_killed(supervisor, gate, stage):
    actor = supervisor.start()
    pid = run(supervisor, actor, os.getpid)
    if stage == "drain":
        supervisor.roster.add_call(actor, actor.handle.run.remote(gate.pass_through))

    supervisor.retire(actor, retirement(clean_up=gate.pass_through, **{f"{stage}_seconds": 0.01}))
    while supervisor.retiring_count:
        assert supervisor.wait(None) == []

    wait_for_exit(pid)
    assert not supervisor.roster.calls


def test_actors_that_found_no_room_can_be_killed_alone(supervisor):
    ended = []
    placed = supervisor.start()
    pid = run(supervisor, placed, os.getpid)
    unplaced = supervisor.start(options={"num_gpus": 99}, on_end=lambda: ended.append(True))

    supervisor.kill_all(ActorState.STARTING)
    supervisor.kill(unplaced)

    assert ended == [True]
    assert list(supervisor.roster.actors) == [placed]
    supervisor.retire_and_wait(placed)
    assert not is_running(pid)
